// Ties the views together: choosing a rank and step in one shows it in the others.

const data = JSON.parse(byId("data").textContent);
const heatMap = new HeatMap((rank, column) => choose(rank, column));
const timeline = new Timeline();
let run;

/** An ordinary rank of the same role to show beside this one, and one with spans if any has. */
function typicalPeer(rank, column) {
  const { role } = run.ranks.get(rank);
  const others = [...run.ranks.keys()].filter((other) => other !== rank && run.cell(other, column));
  const cells = others.map((other) => run.cell(other, column));
  const oddness = (cell) => [
    run.ranks.get(cell.rank).role !== role,
    run.suspects.has(cell.rank),
    -Math.floor(Math.log2(cell.spans.length + 1)),
    Math.abs(cell.excess ?? 0),
  ];
  cells.sort((a, b) => oddness(a).map((value, at) => value - oddness(b)[at]).find(Boolean) ?? 0);
  return cells[0]?.rank ?? "";
}

function choose(rank, column, peer = typicalPeer(rank, column)) {
  byId("rank").value = rank;
  byId("step").value = column;
  byId("peer").value = peer;
  heatMap.choose(rank, column);
  timeline.show(run, column, peer === "" || Number(peer) === rank ? [rank] : [rank, Number(peer)]);
}

/** The cell that a finding points at, else an ordinary step on the rank most behind. */
function cellFor(finding) {
  const named = run.cells.filter((cell) => run.columns[cell.column].step === finding?.step);
  const judged = run.cells.filter((cell) => !run.columns[cell.column].excluded);
  const usable = [named, judged, run.cells].find((cells) => cells.length);
  const { column } = usable[Math.floor((usable.length - 1) / 2)];
  const cells = usable.filter((cell) => cell.column === column).sort((a, b) => b.excess - a.excess);
  return cells.find((cell) => finding?.ranks.includes(cell.rank)) ?? cells[0];
}

function showRun(index) {
  run = new Run(data.runs[index]);
  showFacts(run);
  showTables(run);
  showFindings(run, (finding) => {
    const { rank, column } = cellFor(finding);
    choose(rank, column);
    byId("timeline-panel").scrollIntoView({ behavior: "smooth", block: "nearest" });
  });
  byId("overview").hidden = byId("timeline-panel").hidden = !run.cells.length;
  if (!run.cells.length) return;
  const ranks = [...run.ranks.keys()].map((rank) => [rank, rank]);
  fillSelect(byId("step"), run.columns.map((_, column) => [column, run.stepLabel(column)]));
  fillSelect(byId("rank"), ranks);
  fillSelect(byId("peer"), [["", "none"], ...ranks]);
  byId("peer-choice").hidden = ranks.length < 2;
  showBreakdown(run);
  heatMap.show(run);
  const { rank, column } = cellFor(run.findings[0]);
  choose(rank, column);
}

function redraw() {
  heatMap.draw();
  timeline.draw();
}

const chosen = () => [Number(byId("rank").value), Number(byId("step").value)];
byId("rank").addEventListener("change", () => choose(...chosen()));
for (const id of ["step", "peer"]) {
  byId(id).addEventListener("change", () => choose(...chosen(), byId("peer").value));
}
byId("run").addEventListener("change", () => showRun(Number(byId("run").value)));
addEventListener("resize", redraw);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", redraw);

fillSelect(byId("run"), data.runs.map(({ report, findings }, at) => [at, `${report.run} (${findings.length} found)`]));
byId("run-choice").hidden = data.runs.length < 2;
byId("run").value = Math.max(0, data.runs.findIndex(({ findings }) => findings.length));
showProblems(data.problems);
showRun(Number(byId("run").value));
