// One series on one suite: its verdicts and figures, read out of the page.

function unpack(text, Type) {
  const binary = atob(text);
  return new Type(new Uint8Array(binary.length).map((_, n) => binary.charCodeAt(n)).buffer);
}

function readHistory(data) {
  const codes = unpack(data.codes, Uint8Array);
  const [values, changes, bands] = [data.value, data.change, data.band].map((text) =>
    unpack(text, Float32Array),
  );
  const severalCorpora = new Set(data.tracks.map((track) => track.corpus)).size > 1;
  const tracks = data.order.map((column) => {
    const track = data.tracks[column];
    const isLoss = track.metric === "ppl";
    const corpus = severalCorpora && track.corpus !== track.domain ? ` · ${track.corpus}` : "";
    const name = `${track.language}/${track.domain}${corpus}${isLoss ? "" : ` · ${track.metric}`}`;
    const cell = (at) => {
      const index = at * data.tracks.length + column;
      const [verdict, reason] = data.meanings[codes[index]];
      const [value, change, band] = [values[index], changes[index], bands[index]];
      const baseline = isLoss ? value / (1 + change) : value - change;
      return { at, verdict, reason, value, change, band, baseline };
    };
    return { ...track, isLoss, name, cell };
  });
  return { checkpoints: data.checkpoints, troubleFrom: data.troubleFrom, tracks };
}

function level(track, value) {
  if (!Number.isFinite(value)) return "–";
  if (!track.isLoss) return `${(100 * value).toFixed(1)}%`;
  return value < 1e7 ? value.toFixed(2) : value.toExponential(2);
}

function difference(track, change) {
  if (!Number.isFinite(change)) return "";
  return `${change < 0 ? "" : "+"}${(100 * change).toFixed(1)}${track.isLoss ? "%" : " points"}`;
}

function describe(history, track, at) {
  const cell = track.cell(at);
  const lines = [track.name, history.checkpoints[at].name];
  if (!cell.verdict) return [...lines, "not scored"].join("\n");
  const change = difference(track, cell.change);
  const against = change && `, ${change} against ${level(track, cell.baseline)}`;
  const figure = `${track.metric} ${level(track, cell.value)}${against}`;
  return [...lines, figure, `${cell.verdict}: ${cell.reason}`].join("\n");
}
