// The heat map and the curves. `span` lists the numbers of the checkpoints in view.

const colour = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`).trim();
const clamp = (share) => Math.min(1, Math.max(0, share));
const finite = (value) => (Number.isFinite(value) ? value : null);

// Plotly reads tags and entities in a label, so each such character goes as a character reference.
function label(text, length) {
  const characters = [...text];
  const short = characters.length > length ? `…${characters.slice(1 - length).join("")}` : text;
  return short.replace(/[&<>]/g, (character) => `&#${character.charCodeAt(0)};`);
}

function checkpointAxis(history, span, count) {
  const every = [1, 2, 5]
    .flatMap((digit) => [1, 10, 100, 1000, 10000].map((power) => digit * power))
    .reduce((best, size) => (size * count >= span.length ? Math.min(best, size) : best), Infinity);
  const ticks = span.filter((at) => (at + 1) % every === 0);
  return {
    range: [span[0] - 0.5, span.at(-1) + 0.5],
    tickvals: ticks,
    ticktext: ticks.map((at) => {
      const { step, name } = history.checkpoints[at];
      return step === null ? label(name, 14) : step.toLocaleString("en");
    }),
    tickangle: 0, showgrid: false, zeroline: false, fixedrange: true,
  };
}

function draw(element, history, span, traces, layout, tell) {
  const setups = span.filter((at) => history.checkpoints[at].newSetup).map((at) => ({
    type: "line", x0: at - 0.5, x1: at - 0.5, yref: "paper", y0: 0, y1: 1,
    line: { color: colour("ink"), width: 1.5, dash: "dot" },
  }));
  const font = { family: getComputedStyle(element).fontFamily, size: 11, color: colour("soft") };
  const look = { paper_bgcolor: "transparent", plot_bgcolor: "transparent", showlegend: false };
  element.style.height = `${layout.height}px`;
  Plotly.newPlot(element, traces, { ...look, font, shapes: setups, ...layout }, {
    displayModeBar: false, responsive: true,
  });
  const tooltip = document.getElementById("tooltip");
  element.on("plotly_unhover", () => (tooltip.hidden = true));
  element.on("plotly_hover", ({ points, event }) => {
    tooltip.textContent = tell(points[0]);
    tooltip.hidden = false;
    tooltip.style.left = `${Math.min(event.clientX + 14, innerWidth - tooltip.offsetWidth - 24)}px`;
    tooltip.style.top = `${Math.min(event.clientY + 16, innerHeight - tooltip.offsetHeight - 8)}px`;
  });
}

// Each verdict has a stretch of the colour scale, and the size of the change a place within it.
const SHADES = {
  ok: ["level", "better"], unjudged: ["unjudged", "unjudged"], watch: ["watch", "watch"],
  regressed: ["worse", "worst"], broken: ["broken", "broken"],
};

function shade(track, { verdict, change }) {
  if (!verdict) return null;
  const worsening = (track.isLoss ? Math.log1p(change) : -change) || 0;
  const size = clamp(verdict === "ok" ? -worsening / 0.12 : worsening / Math.LN2);
  return Object.keys(SHADES).indexOf(verdict) + 0.01 + 0.98 * size;
}

function drawHeatMap(element, history, span, tracks) {
  const stretches = Object.values(SHADES);
  const trace = {
    type: "heatmap", x: span, y: tracks.map((_, row) => row),
    z: tracks.map((track) => span.map((at) => shade(track, track.cell(at)))),
    zmin: 0, zmax: stretches.length,
    colorscale: stretches.flatMap((ends, n) =>
      ends.map((name, end) => [(n + end) / stretches.length, colour(name)]),
    ),
    xgap: element.clientWidth / span.length > 9 ? 2 : 0, ygap: 2,
    showscale: false, hoverinfo: "none",
  };
  const layout = {
    height: 36 + tracks.length * (tracks.length > 16 ? 17 : 24),
    margin: { l: 0, r: 24, t: 4, b: 32 },
    xaxis: checkpointAxis(history, span, element.clientWidth / 110),
    yaxis: {
      range: [tracks.length - 0.5, -0.5], tickvals: trace.y,
      ticktext: tracks.map((track) => label(track.name, element.clientWidth > 600 ? 44 : 18)),
      tickfont: { size: 12, color: colour("ink") }, ticks: "", ticklabelstandoff: 8,
      ticklabeloverflow: "allow", automargin: true, showgrid: false, zeroline: false, fixedrange: true,
    },
  };
  draw(element, history, span, [trace], layout, ({ x, y }) => describe(history, tracks[y], x));
}

// Figures of different setups do not compare, so no line joins them.
function unbrokenRuns(history, cells, has) {
  const runs = [];
  cells.forEach((cell, n) => {
    if (!has(cell)) return;
    if (!n || !has(cells[n - 1]) || history.checkpoints[cell.at].newSetup) runs.push([]);
    runs.at(-1).push(cell);
  });
  return runs;
}

const joined = (runs, pick) => runs.flatMap((run) => [...pick(run), null]);

// The steep start of training would flatten the rest, and so would the wide band that follows it.
function valueRange(track, cells) {
  const banded = cells.filter((cell) => Number.isFinite(cell.band));
  const judged = cells.filter((c) => c.at >= (banded[0]?.at ?? 0) || c.verdict === "regressed");
  const edges = banded.slice(banded.length / 2).flatMap((cell) => [cell.band, cell.baseline]);
  const scaled = [...judged.map((cell) => cell.value), ...edges]
    .filter(Number.isFinite)
    .map((value) => (track.isLoss ? Math.log10(value) : value));
  const [low, high] = scaled.length ? [Math.min(...scaled), Math.max(...scaled)] : [0, 1];
  const room = Math.max(0.12 * (high - low), 0.005);
  return [low - room, high + room];
}

function drawCurve(element, history, span, track) {
  const cells = span.map(track.cell).filter((cell) => cell.verdict);
  const range = valueRange(track, cells);
  const unscale = (share) => {
    const scaled = range[0] + share * (range[1] - range[0]);
    return track.isLoss ? 10 ** scaled : scaled;
  };
  const bands = unbrokenRuns(history, cells, (cell) => Number.isFinite(cell.band + cell.baseline));
  const band = {
    x: joined(bands, (run) => [...run, ...run.toReversed()].map((cell) => cell.at)),
    y: joined(bands, (run) => [...run.map((c) => c.band), ...run.map((c) => c.baseline).reverse()]),
    mode: "none", fill: "toself", fillcolor: colour("band"), hoverinfo: "skip",
  };
  const lines = unbrokenRuns(history, cells, (cell) => Number.isFinite(cell.value));
  const line = {
    x: joined(lines, (run) => run.map((cell) => cell.at)),
    y: joined(lines, (run) => run.map((cell) => cell.value)),
    mode: span.length <= 40 ? "lines+markers" : "lines", marker: { size: 3.5 },
    line: { color: colour("good"), width: 1.5 }, hoverinfo: "none",
  };
  const marks = [["watch", "diamond"], ["regressed", "triangle-up"], ["broken", "x"]].map(
    ([verdict, symbol]) => {
      const marked = cells.filter((cell) => cell.verdict === verdict);
      return {
        x: marked.map((cell) => cell.at), y: marked.map((c) => finite(c.value) ?? unscale(0.93)),
        mode: "markers", hoverinfo: "none",
        marker: { symbol, size: span.length <= 40 ? 8 : 5, color: colour(SHADES[verdict][0]) },
      };
    },
  );
  const ticks = [0.1, 0.5, 0.9].map(unscale);
  const layout = {
    height: 136, margin: { l: 44, r: 24, t: 4, b: 20 }, hovermode: "x",
    xaxis: checkpointAxis(history, span, 4),
    yaxis: {
      type: track.isLoss ? "log" : "linear", range, tickvals: ticks, automargin: true,
      ticktext: ticks.map((value) => level(track, value)),
      ticklabelstandoff: 4, gridcolor: colour("rule"), zeroline: false, fixedrange: true,
    },
  };
  draw(element, history, span, [band, line, ...marks], layout, ({ x }) => describe(history, track, x));
}
