import re
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest
from synthetic_store import START, Corpus, SyntheticStore, documents

from pplflow.analysis import check_store, exit_status, record_verdicts
from pplflow.config.check import CheckConfig
from pplflow.config.errors import InputError
from pplflow.storage import connect


def corpus(count=20, first=0, languages=("en", "es", "fr"), **options):
    texts = [d for language in languages for d in documents(language, count, first=first)]
    return Corpus("news", texts, **options)


NEWS = corpus()


def losses(texts, step, shift=0.0, **rises):
    """A slowly improving model that wobbles by 1%, and finds later documents far harder."""
    rng = np.random.default_rng(step)
    wobble = {language: rng.normal(0, 0.01) for language in ("en", "es", "fr")}
    per_token = [
        3 + int(d.doc_id.split("-")[-1]) / 10 + wobble[d.language] + rises.get(d.language, 0)
        for d in texts.documents
    ]
    noise = rng.normal(0, 0.01, len(per_token))
    return {texts: (per_token + noise + shift - 0.002 * step) * texts.tokens}


@pytest.fixture
def store(tmp_path):
    return SyntheticStore(tmp_path)


@pytest.fixture
def healthy(store):
    for step in range(1, 13):
        store.add(step, losses(NEWS, step))
    return store


def check(store, max_age_hours=None, **settings):
    (found,) = check_store(
        store.location, settings=CheckConfig(**settings), max_age_hours=max_age_hours
    )
    return found


def verdicts(found):
    return {row.language: row.verdict for row in found.slices}


def test_a_healthy_run_is_green_and_says_what_it_could_have_seen(healthy):
    healthy_check = check(healthy)
    assert (healthy_check.status, healthy_check.exit_status) == ("ok", 0)
    assert not healthy_check.incidents
    assert 0.02 < healthy_check.detectable < 0.12
    healthy.add(13, losses(NEWS, 13, es=1.5 * healthy_check.detectable))
    assert verdicts(check(healthy))["es"] == "regressed"


def test_an_incident_is_new_then_ongoing_then_recovered(healthy):
    states = []
    for step, rise in enumerate([0.5, 0.5, 0, 0], 13):
        healthy.add(step, losses(NEWS, step, es=rise))
        found = check(healthy)
        (incident,) = found.incidents
        states.append((incident.state, incident.is_current, found.exit_status))
        assert (incident.last_good.step, incident.first_bad.step) == (12, 13)
        assert re.match(r"es/web in news: perplexity \+(59|6\d)\.\d%", incident.summary)
    assert states == [
        ("new", True, 3),
        ("ongoing", True, 3),
        ("recovered", True, 0),
        ("recovered", False, 0),
    ]


def test_slices_that_turn_red_after_the_same_last_good_checkpoint_are_one_incident(healthy):
    history = check(healthy).history
    just_outside = np.log(history.band[-1, 2] / history.value[-1, 2]) + 0.01
    for step in (13, 14):
        healthy.add(step, losses(NEWS, 12, es=0.5, fr=just_outside))
    found = check(healthy)
    assert list(found.history.verdicts[-2:, 2]) == ["watch", "regressed"]
    assert [len(incident.tracks) for incident in found.incidents] == [2]


def test_all_that_happened_since_the_last_recorded_night_is_news(healthy):
    record_verdicts(healthy.store, [check(healthy)])
    for step, rises in enumerate([{"fr": 0.5}, {"es": 0.5}, {"es": 0.5}, {"es": 0.5}], 13):
        healthy.add(step, losses(NEWS, step, **rises))
    for _ in range(2):
        found = check(healthy)
        assert [(i.state, i.is_current) for i in found.incidents] == [
            ("new", True),
            ("recovered", True),
        ]
        record_verdicts(healthy.store, [found])


def test_recording_keeps_every_verdict_and_a_quiet_night_adds_nothing(healthy):
    assert record_verdicts(healthy.store, [check(healthy)]) == 36
    files = healthy.store.files_in("verdicts")
    assert record_verdicts(healthy.store, [check(healthy)]) == 0
    assert healthy.store.files_in("verdicts") == files
    healthy.add(13, losses(NEWS, 13, es=0.5))
    query = "SELECT step, language, last_good_step FROM verdicts WHERE verdict = 'regressed'"
    for settings, red in (({}, [(13, "es", 12)]), ({"tolerance": 99}, []), ({}, [(13, "es", 12)])):
        assert record_verdicts(healthy.store, [check(healthy, **settings)])
        assert connect(healthy.location).sql(query).fetchall() == red


def test_a_short_history_is_unjudged_yet_catches_a_gross_jump(store):
    for step in (1, 2):
        store.add(step, losses(NEWS, step))
    found = check(store)
    assert (found.status, found.exit_status) == ("unjudged", 1)
    assert "too little history" in found.summary
    for step in range(3, 14):
        store.add(step, losses(NEWS, step, es=0.5))
    history = check(store).history
    assert list(history.verdicts[2:, 1]) == ["regressed"] * 11
    assert list(history.verdicts[:, 0]) == ["unjudged"] * 8 + ["ok"] * 5


@pytest.mark.parametrize("loss", [np.nan, np.inf])
def test_one_loss_that_is_not_finite_breaks_its_slice_and_spoils_no_later_verdict(healthy, loss):
    values = losses(NEWS, 13)
    values[NEWS][0] = loss
    healthy.add(13, values)
    found = check(healthy)
    assert (found.status, found.exit_status, verdicts(found)["en"]) == ("broken", 3, "broken")
    healthy.add(14, losses(NEWS, 14))
    assert check(healthy).status == "ok"
    assert max(row.detectable for row in check(healthy).slices) < 0.2
    healthy.add(15, losses(NEWS, 15, en=0.5))
    assert verdicts(check(healthy))["en"] == "regressed"


def test_one_wild_document_is_no_regression(healthy):
    values = losses(NEWS, 13)
    values[NEWS][0] *= 3
    healthy.add(13, values)
    assert verdicts(check(healthy))["en"] == "watch"


def test_a_tiny_slice_is_never_ok(store):
    tiny = corpus(3)
    for step in range(1, 13):
        store.add(step, losses(tiny, step))
    assert (check(store).status, set(verdicts(check(store)).values())) == ("unjudged", {"unjudged"})


def test_one_long_document_is_judged_by_blocks_of_tokens(store):
    book = Corpus("book", documents("en", 1, words=2000))
    rng = np.random.default_rng(0)
    for step in range(1, 13):
        store.add(step, {book: rng.normal(3, 0.3, (1, 2000))})
    assert check(store).status == "ok"
    store.add(13, {book: rng.normal(3.3, 0.3, (1, 2000))})
    assert check(store).status == "regressed"


def test_accuracy_that_falls_is_a_regression_though_the_loss_holds(store):
    quiz = Corpus("quiz", documents("en", 200), "choice")
    rng = np.random.default_rng(0)
    for step, known in enumerate([150] * 12 + [80]):
        correct = (np.arange(200) < known) ^ (rng.random(200) < 0.02)
        nll = [None, *rng.normal(50, 1, 199)]
        store.add(step, {quiz: nll}, correct={quiz: correct})
    found = {row.metric: row for row in check(store).slices}
    assert (found["ppl"].verdict, found["acc"].verdict) == ("ok", "regressed")
    assert found["acc"].change == pytest.approx(-0.34, abs=0.04)


@pytest.mark.parametrize(("rise", "verdict"), [(0, "ok"), (0.3, "regressed")])
@pytest.mark.parametrize("changed", [corpus(40), corpus(12), corpus(20, first=8)])
def test_other_documents_neither_raise_nor_hide_an_alarm(healthy, changed, rise, verdict):
    for step in (13, 14):
        healthy.add(step, losses(changed, step, es=rise))
        assert verdicts(check(healthy)) == {"en": "ok", "es": verdict, "fr": "ok"}


NEW_SETUPS = [
    (corpus(first=100), {}),
    (corpus(tokenizer="bytes"), {}),
    (NEWS, {"window": 64}),
]


@pytest.mark.parametrize(("texts", "options"), NEW_SETUPS)
def test_history_starts_again_where_nothing_compares(healthy, texts, options):
    healthy.add(13, losses(texts, 13, shift=1), **options)
    found = check(healthy)
    assert (found.status, found.incidents) == ("unjudged", [])
    assert "History starts again at step 13" in found.notes[0]


@pytest.mark.parametrize(("texts", "options"), NEW_SETUPS)
def test_a_checkpoint_scored_under_both_setups_joins_their_histories(healthy, texts, options):
    healthy.add(12, losses(texts, 12, shift=1), **options)
    healthy.add(13, losses(texts, 13, shift=1, es=0.15), **options)
    assert verdicts(check(healthy)) == {"en": "ok", "es": "regressed", "fr": "ok"}


@pytest.mark.parametrize(("texts", "options"), NEW_SETUPS)
def test_an_incident_survives_a_new_setup_and_can_still_recover(healthy, texts, options):
    healthy.add(13, losses(NEWS, 13, es=0.5))
    for step in (14, 15):
        healthy.add(step, losses(texts, step, shift=-1, es=0.5), **options)
        (incident,) = check(healthy).incidents
        assert (incident.state, incident.last_good.step) == ("ongoing", 12)
    healthy.add(16, losses(texts, 16, shift=-1), **options)
    assert check(healthy).incidents[0].state == "recovered"


def test_dropping_a_slice_from_the_corpus_does_not_silence_it(healthy):
    rest = corpus(languages=("en", "fr"))
    healthy.add(13, losses(NEWS, 13, es=0.5))
    for step in (12, 13, 14):
        healthy.add(step, losses(rest, step))
    found = check(healthy)
    assert found.exit_status == 3
    assert "no longer scored" in found.incidents[0].summary


@pytest.mark.parametrize(("rise", "status"), [(0, "ok"), (0.5, "regressed")])
def test_a_run_with_another_window_neither_hides_nor_fakes_a_verdict(healthy, rise, status):
    healthy.add(14, losses(NEWS, 14, es=rise))
    healthy.add(14, losses(NEWS, 14, shift=2 - 8 * rise), window=64)
    healthy.add(13, losses(NEWS, 13, shift=2), window=64, written_at=START)
    assert check(healthy).status == status


def test_checkpoints_are_judged_in_step_order_whatever_the_order_of_scoring_or_copying(store):
    seconds = np.random.default_rng(0).permutation(13)
    for step in range(13, 0, -1):
        written_at = START + timedelta(seconds=int(seconds[step - 1]))
        store.add(step, losses(NEWS, step, es=0.5 * (step == 13)), written_at=written_at)
    found = check(store)
    assert [checkpoint.step for checkpoint in found.history.checkpoints] == list(range(1, 14))
    assert (found.status, found.notes) == ("regressed", [])


def test_a_rollback_abandons_the_steps_above_it_and_says_so(healthy):
    for step in (13, 14, 15):
        healthy.add(step, losses(NEWS, step, es=0.5))
    healthy.fail(16, "out of memory")
    healthy.add(13, losses(NEWS, 13), checkpoint="again")
    found = check(healthy)
    assert (found.status, found.checkpoint.name, found.incidents) == ("ok", "again", [])
    assert "again was written after 3" in found.notes[0]


def test_restoring_an_early_checkpoint_is_no_rollback(healthy):
    healthy.add(0, losses(NEWS, 0))
    assert (check(healthy).checkpoint.step, check(healthy).notes) == (12, [])


def test_checkpoints_without_steps_are_ordered_by_when_first_seen(store):
    for number, name in enumerate("cba"):
        store.add(None, losses(NEWS, number), checkpoint=name)
    store.add(None, losses(corpus(21), 0), checkpoint="c")
    assert [checkpoint.name for checkpoint in check(store).history.checkpoints] == list("cba")


def test_green_must_be_earned_by_the_newest_checkpoint(healthy):
    healthy.fail(13, "a tensor is missing")
    found = check(healthy)
    assert (found.status, found.exit_status) == ("failed", 1)
    assert "a tensor is missing" in found.summary
    healthy.add(14, losses(NEWS, 14), written_at=datetime.now(UTC) - timedelta(hours=30))
    assert check(healthy, {"run": 31}).status == "ok"
    assert "a tensor is missing" in check(healthy).notes[0]
    assert (check(healthy, {"run": 29}).status, check(healthy, 29).exit_status) == ("stale", 1)


def test_a_series_that_only_failed_is_failed(store):
    store.fail(1, "no tokenizer")
    assert (check(store).status, check(store).checkpoint) == ("failed", None)


def test_a_reference_model_or_side_suite_does_not_spoil_green_but_a_young_run_does(healthy):
    healthy.add(None, losses(NEWS, 0), series="gpt2", checkpoint="gpt2")
    healthy.add(12, losses(NEWS, 12), suite="side")
    assert exit_status(check_store(healthy.location)) == 0
    assert exit_status(check_store(healthy.location, series="gpt2")) == 1
    healthy.add(1, losses(NEWS, 1), series="young")
    assert exit_status(check_store(healthy.location)) == 1


def test_a_pinned_baseline_and_a_tolerance_make_a_gate_with_no_history(store):
    release = store.add(1, losses(NEWS, 1), series="release")
    store.add(1, losses(corpus(30), 1, es=0.04, fr=0.01))
    settings = CheckConfig(baseline=release, tolerance=2)
    (found,) = check_store(store.location, series="run", settings=settings)
    assert verdicts(found) == {"en": "ok", "es": "regressed", "fr": "ok"}
    assert found.slices[0].change == pytest.approx(0.04, abs=0.005)
    assert check_store(store.location, series="release", settings=settings)[0].exit_status == 1
    with pytest.raises(InputError, match="'typo' is no checkpoint"):
        check(store, baseline="typo")


def test_a_new_setup_does_not_open_a_pinned_gate(healthy):
    healthy.add(13, losses(NEWS, 13, es=0.5))
    healthy.add(14, losses(NEWS, 14, es=0.5), window=64)
    assert check(healthy, baseline="run/checkpoint-2").status == "regressed"


def test_a_pinned_baseline_replaces_the_best_stretch(healthy):
    healthy.add(13, losses(NEWS, 13, es=-0.5))
    for step in (14, 15, 16):
        healthy.add(step, losses(NEWS, step, es=-0.5 * (step < 16)))
    assert check(healthy).status == "regressed"
    assert check(healthy, baseline="run/checkpoint-2").status == "ok"


def test_a_quick_restart_also_abandons_what_was_written_just_before_it(store):
    def at(minutes):
        return {"written_at": START + timedelta(minutes=minutes)}

    for step in range(1, 16):
        store.add(step, losses(NEWS, step), **at(30 * step))
    store.fail(16, "cut short", **at(460))
    store.add(13, losses(NEWS, 13, es=0.5), checkpoint="again", **at(490))
    found = check(store, tolerance=99)
    assert (found.checkpoint.name, found.status) == ("again", "ok")
    assert check(store).status == "regressed"


def test_a_slice_too_small_to_test_is_red_when_its_perplexity_doubles(store):
    tiny = corpus(1)
    for step in range(1, 13):
        store.add(step, losses(tiny, step))
    assert check(store).detectable == pytest.approx(1)
    store.add(13, losses(tiny, 13, es=1))
    assert verdicts(check(store)) == {"en": "unjudged", "es": "regressed", "fr": "unjudged"}


def test_pruned_token_losses_do_not_hide_a_regression_of_two_books(store):
    books, rng = Corpus("books", documents("en", 2, words=1000)), np.random.default_rng(0)
    for step in range(1, 13):
        store.add(step, {books: rng.normal(3000, 10, 2)})
    store.add(13, {books: [3200.0, 3600.0]})
    assert check(store).status == "regressed"


def test_a_slice_that_leaves_the_suite_is_named(healthy):
    healthy.add(13, losses(corpus(languages=("en", "fr")), 13))
    assert check(healthy).notes == ["No longer scored: es/web in news."]


def test_an_infinite_pinned_baseline_passes_nothing(store):
    release = store.add(1, losses(NEWS, 1, shift=np.inf))
    store.add(2, losses(NEWS, 2))
    assert check(store, baseline=release, tolerance=2).exit_status == 1


def test_the_series_that_ends_in_the_pinned_baseline_does_not_spoil_green(store):
    release = store.add(1, losses(NEWS, 1), series="release")
    store.add(1, losses(NEWS, 1))
    settings = CheckConfig(baseline=release, tolerance=2)
    assert exit_status(check_store(store.location, settings=settings)) == 0
