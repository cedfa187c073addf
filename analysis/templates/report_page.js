// The page's controls. A series is drawn when it is first shown, its worst slices first.

const FIRST_ROWS = 24;
const CURVES_AT_A_TIME = 12;
const LABELS = ["language", "domain", "metric"];

function create(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

function fillControls(form, history) {
  for (const name of LABELS) {
    const values = [...new Set(history.tracks.map((track) => track[name]))].sort();
    form.elements[name].append(...values.map((value) => new Option(value, value)));
    form.elements[name].hidden = values.length < 2;
  }
  const count = history.checkpoints.length;
  const sizes = [30, 100, 300].filter((size) => size < count);
  const needed = Math.max(100, 1.2 * (count - (history.troubleFrom ?? count)));
  const select = form.elements.span;
  select.append(...sizes.map((size) => new Option(`Last ${size} checkpoints`, size)));
  select.append(new Option(`All ${count} checkpoints`, count));
  select.value = sizes.find((size) => size >= needed) ?? count;
  select.hidden = !sizes.length;
}

function curveFigure(history, track) {
  const { verdict, value, change } = track.cell(history.checkpoints.length - 1);
  const newest = verdict === "broken" ? verdict : `${level(track, value)}\u2002${difference(track, change)}`;
  const caption = create(
    "figcaption", {},
    create("bdi", { dir: "ltr", title: track.name }, track.name),
    create("span", { className: verdict }, newest),
  );
  return create("figure", {}, caption, create("div", {}));
}

function drawSeries(article, history) {
  const [form, heat, curves, moreRows, moreCurves, setup] = [
    "form", ".heat", ".curves", ".more-rows", ".more-curves", ".setup",
  ].map((selector) => article.querySelector(selector));
  const span = [...history.checkpoints.keys()].slice(-form.elements.span.value);
  const tracks = history.tracks.filter((track) =>
    LABELS.every((name) => [track[name], ""].includes(form.elements[name].value)),
  );
  setup.hidden = !span.some((at) => history.checkpoints[at].newSetup);
  article.querySelectorAll(".js-plotly-plot").forEach((plot) => Plotly.purge(plot));
  curves.replaceChildren(...(tracks.length ? [] : ["No slice has these labels."]));

  const showRows = (count) => {
    heat.hidden = !tracks.length;
    if (tracks.length) drawHeatMap(heat, history, span, tracks.slice(0, count));
    moreRows.hidden = count >= tracks.length;
    moreRows.textContent = `Show all ${tracks.length} rows`;
  };
  const addCurves = () => {
    const shown = curves.childElementCount;
    for (const track of tracks.slice(shown, shown + CURVES_AT_A_TIME)) {
      drawCurve(curves.appendChild(curveFigure(history, track)).lastChild, history, span, track);
    }
    moreCurves.hidden = curves.childElementCount === tracks.length;
    moreCurves.textContent = `Show more (${tracks.length - curves.childElementCount} left)`;
  };
  moreRows.onclick = () => showRows(Infinity);
  moreCurves.onclick = addCurves;
  showRows(FIRST_ROWS);
  addCurves();
}

const charts = JSON.parse(document.getElementById("charts").textContent);
const articles = [...document.querySelectorAll("article")];
const tabs = [...document.querySelectorAll("nav button")];

function show(number) {
  articles.forEach((article, n) => (article.hidden = n !== number));
  tabs.forEach((tab, n) => tab.setAttribute("aria-pressed", n === number));
  const form = articles[number].querySelector("form");
  if (form && !form.onchange) {
    const history = readHistory(charts[number]);
    fillControls(form, history);
    form.onchange = () => drawSeries(articles[number], history);
  }
  form?.onchange();
}

// If the nightly run stops, its last report stays in place, as green as it was.
const written = new Date(document.querySelector("time").dateTime);
const days = Math.floor((Date.now() - written) / 86_400_000);
if (days >= 2) document.querySelector("h1").append(`, as of ${days} days ago`);

tabs.forEach((tab, number) => (tab.onclick = () => show(number)));
matchMedia("(prefers-color-scheme: dark)").onchange = () => show(articles.findIndex((a) => !a.hidden));
show(0);
