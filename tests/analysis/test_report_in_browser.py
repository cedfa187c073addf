import os
import shutil
from datetime import UTC, datetime, timedelta
from itertools import combinations

import numpy as np
import pytest
from synthetic_store import Corpus, SyntheticStore, documents

from pplflow.analysis.report import write_report
from pplflow.corpora.documents import Document

MARKUP = '</script><img src=x onerror="alert(1)"><a href="x.html">&amp;%{x}'
TEXTS = {"ar": "أعلنت البلدية خطة", "ja": "市長は計画を発表", MARKUP[-24:]: MARKUP}
NEWS = Corpus(
    "news",
    [
        Document(f"{text} {number}", f"{MARKUP}{number}", language, "web")
        for language, text in TEXTS.items()
        for number in range(12)
    ],
)
BYTES = Corpus(
    "bytes",
    [Document(f"東京都の川 {number:02}", str(number), "zh", "law") for number in range(12)],
    tokenizer="bytes",
)
WIDE = Corpus("wide", [d for n in range(30) for d in documents(f"l{n:02}", 10, words=2)])


def losses(corpus, step, level):
    rng = np.random.default_rng(step)
    return {corpus: [level + rng.normal(0, 0.01, count) for count in corpus.tokens]}


@pytest.fixture(scope="module")
def report_file(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    store = SyntheticStore(folder / "store")
    for step in range(1, 13):
        store.add(step, losses(NEWS, step, 2 if step < 12 else 4), series="a")
    for step, level in enumerate([2, 4], 1):
        store.add(step, losses(BYTES, step, level), series="b", suite="bytes")
    for step, window in enumerate([64, 64, 128, 128], 1):
        store.add(step, losses(WIDE, step, 2), series=MARKUP, window=window)
    store.add(None, losses(NEWS, 1, np.nan), series="z", checkpoint="z")
    store.add(None, losses(NEWS, 1, 2), series="z", checkpoint="z2")
    store.fail(0, f"{MARKUP}\u202e\x1b", series="a")
    write_report(store.location, folder / "report.html", pending=[(MARKUP, MARKUP)])
    return folder / "report.html"


@pytest.fixture(scope="module")
def opened(report_file):
    """The page, and all that it has requested or complained of."""
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("no chromium on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        page = browser.new_page(viewport={"width": 1280, "height": 720}, offline=True)
        events = []
        page.on("request", lambda request: events.append(request.url))
        page.on("console", lambda message: events.append(message.text))
        page.on("pageerror", lambda error: events.append(str(error)))
        page.goto(report_file.as_uri(), timeout=120_000)
        yield page, events
        browser.close()


@pytest.fixture
def show(opened, report_file):
    """Open a series' tab. Whatever a test does, the page requests nothing and logs nothing."""
    page, events = opened

    def show(series):
        page.locator("nav button").filter(has=page.get_by_text(series, exact=True)).click()
        return page.locator("article:visible")

    yield show
    assert [event for event in events if not event.startswith("data:")] == [report_file.as_uri()]


def test_the_first_screen_has_the_verdict_the_incidents_and_the_counts(show):
    page = show("a").page
    assert page.inner_text("h1") == "Regression"
    assert page.locator("#counts dd").all_inner_texts() == ["20", "1", "1"]
    assert "since step 12; last good: step 11." in page.inner_text("#findings")
    assert page.eval_on_selector("#verdict", "e => e.offsetTop + e.offsetHeight") < 720
    assert "verall" not in page.inner_text("#verdict")


def test_a_cell_of_the_heat_map_tells_its_figures(show):
    article = show("a")
    article.get_by_label("Language").select_option("ja")
    area = article.locator(".heat .nsewdrag")
    area.scroll_into_view_if_needed()
    box = area.bounding_box()
    article.page.mouse.move(box["x"] + box["width"] * 11.5 / 12, box["y"] + box["height"] / 2)
    article.page.wait_for_selector("#tooltip:visible")
    name, checkpoint, figures, verdict = article.page.inner_text("#tooltip").splitlines()
    article.get_by_label("Language").select_option("")
    assert (name, checkpoint) == ("ja/web", "a/checkpoint-12")
    assert float(figures.split()[1].rstrip(",")) == pytest.approx(np.exp(4), rel=0.01)
    assert float(figures.split()[-1]) == pytest.approx(np.exp(2), rel=0.01)
    assert verdict.startswith("regressed")


def test_each_curve_has_its_noise_band_and_a_mark_where_it_left_it(show):
    plots = show("a").locator("figure .js-plotly-plot")
    assert plots.count() == 3
    assert plots.first.locator(".js-fill").first.bounding_box()["width"] > 10
    band, line, _, regressed, _ = plots.first.evaluate("e => e.data")
    assert regressed["x"] == [11]
    assert line["y"][10] < max(band["y"][:-1]) < line["y"][11]


def test_a_broken_checkpoint_is_marked_although_it_has_no_value(show):
    plot = show("z").locator("figure .js-plotly-plot").first
    assert plot.evaluate("e => e.data.at(-1).x") == [0]
    assert plot.locator(".trace").last.locator(".point").count() == 1


def test_no_line_joins_two_setups(show):
    article = show(MARKUP)
    assert article.locator("figure .js-plotly-plot").first.evaluate("e => e.data[1].x") == [
        *(0, 1, None),
        *(2, 3, None),
    ]
    assert article.locator(".legend .setup").is_visible()


def test_every_slice_can_be_reached(show):
    article = show(MARKUP)
    article.get_by_role("button", name="Show all 30 rows").click()
    assert article.locator(".heat .ytick text:visible").count() == 30
    while (more := article.get_by_role("button", name="Show more")).is_visible():
        more.click()
    assert article.locator("figure").count() == 30


def test_users_text_stays_text(show):
    article = show("a")
    page = article.page
    assert page.locator("img, a").count() == 0
    assert f"{MARKUP[-24:]}/web" in article.locator(".heat .ytick").all_text_contents()
    assert any(MARKUP in text for text in article.locator("blockquote").all_inner_texts())
    assert f"{MARKUP}\ufffd\ufffd" in page.inner_text("#findings")


def test_arabic_runs_right_to_left(show):
    marks = show("a").locator("blockquote:lang(ar)").first.locator("mark")
    assert "".join(marks.all_text_contents()).startswith(TEXTS["ar"])
    first, second = (marks.nth(number).bounding_box()["x"] for number in (0, 1))
    assert first > second


def test_a_character_cut_into_byte_tokens_is_shown_whole(show):
    marks = show("b").locator("blockquote:lang(zh)").first.locator("mark")
    assert marks.all_text_contents()[:5] == list("東京都の川")


def test_a_phone_needs_no_scrolling_sideways(show):
    page = show("a").page
    page.set_viewport_size({"width": 380, "height": 720})
    show("a")
    width = page.evaluate("document.documentElement.scrollWidth")
    page.set_viewport_size({"width": 1280, "height": 720})
    assert width == 380


@pytest.mark.parametrize("scheme", ["dark", "light"])
def test_verdicts_differ_in_lightness_so_that_they_need_no_colour_vision(show, scheme):
    page = show("b").page
    page.emulate_media(color_scheme=scheme)

    def lightness(name):
        rgb = np.array(list(bytes.fromhex(page.evaluate(f"colour('{name}')")[1:]))) / 255
        return 116 * np.cbrt(((rgb + 0.055) / 1.055) ** 2.4 @ [0.2126, 0.7152, 0.0722]) - 16

    ramps = [("level", "better"), ("watch",), ("worse", "worst"), ("broken",)]
    spans = [sorted(map(lightness, ramp)) for ramp in ramps]
    for one, other in combinations(spans, 2):
        assert max(one[0] - other[-1], other[0] - one[-1]) > 5


def test_an_old_report_says_so_in_its_headline(opened, report_file):
    page = opened[0].context.browser.new_page(offline=True)
    page.clock.set_fixed_time(datetime.now(UTC) + timedelta(days=3))
    page.goto(report_file.as_uri(), timeout=120_000)
    assert page.inner_text("h1") == "Regression, as of 3 days ago"
