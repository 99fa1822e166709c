// The parts of the page that are words and tables.

const FINDINGS_AT_FIRST = 5;

function showFacts(run) {
  document.title = `otelprof: ${run.report.run}`;
  byId("run-name").textContent = run.report.run;
  const facts = [
    ["Ranks", run.ranks.size.toLocaleString("en")],
    ["Steps", run.report.steps.toLocaleString("en")],
    [run.report.steps ? "Median step" : "Length", nanoseconds(run.report.median_step_ns)],
  ];
  byId("facts").replaceChildren(
    ...facts.map(([name, value]) => element("div", "", element("dt", "", name), element("dd", "", value))),
  );
}

function findingCard(run, finding, onShow) {
  const kind = element("span", "kind", finding.kind.replaceAll("_", " "));
  const bar = element("div", "bar", kind, element("h2", "", finding.summary));
  if (run.columns.some(({ step }) => step !== null && step === finding.step)) {
    const button = element("button", "", `Show step ${finding.step}`);
    button.addEventListener("click", () => onShow(finding));
    bar.append(button);
  }
  const place = [finding.host && `Host ${finding.host}.`, finding.trace_id && `Trace ${finding.trace_id}.`];
  const lines = [finding.evidence.join(" "), place.filter(Boolean).join(" ")].filter(Boolean);
  const card = element("article", "finding", bar, element("ul", "", ...lines.map((line) => element("li", "", line))));
  if (finding.advice) card.append(element("p", "advice", finding.advice));
  if (finding.stacks) {
    card.append(element("details", "", element("summary", "", "Python stacks"), element("pre", "", finding.stacks)));
  }
  return card;
}

function showFindings(run, onShow) {
  const cards = run.findings.map((finding) => findingCard(run, finding, onShow));
  const rest = cards.splice(FINDINGS_AT_FIRST);
  if (rest.length) {
    cards.push(element("details", "", element("summary", "", `${rest.length} more findings`), ...rest));
  }
  if (!cards.length) {
    const judged = `${run.report.steps_judged} of ${run.report.steps} steps could be judged.`;
    cards.push(element("article", "finding clear", element("h2", "", run.report.steps_judged ? "Nothing found." : "Nothing found, but no step could be judged."), element("p", "caption", judged)));
  }
  byId("findings").replaceChildren(...cards);
  byId("notes").replaceChildren(...run.report.notes.map((note) => element("li", "", note)));
}

function showTable(id, title, columns, rows, caption) {
  const line = (tag, texts) => element("tr", "", ...texts.map((text) => element(tag, "", text)));
  const body = element("tbody", "", ...rows.map((row) => line("td", row)));
  for (const { firstChild } of body.children) firstChild.title = firstChild.textContent;
  const panel = byId(id);
  panel.hidden = !rows.length;
  panel.replaceChildren(element("h2", "", title), element("table", "", element("thead", "", line("th", columns)), body));
  if (caption) panel.append(element("p", "caption", caption));
}

function showTables({ report }) {
  const named = (row) => `${row.name} ${row.shapes ?? ""}`.trim();
  for (const kind of ["operators", "kernels"]) {
    const rows = report[kind].map((row) => [
      named(row), nanoseconds(row.self_ns), percent(row.share), nanoseconds(row.total_ns), row.calls.toLocaleString("en"),
    ]);
    showTable(kind, `Top ${kind}`, ["Name", "Self", "Share", "Total", "Calls"], rows);
  }
  if (report.kernels_untraced) {
    byId("kernels").replaceChildren(element("h2", "", "No kernels"), element("p", "caption", report.kernels_untraced));
    byId("kernels").hidden = false;
  }

  const phases = report.phases.map((row) => [
    row.phase,
    nanoseconds(row.mean_ns),
    percent(row.share),
    `${nanoseconds(row.least_ns)} on rank ${row.least_rank}`,
    `${nanoseconds(row.most_ns)} on rank ${row.most_rank}`,
  ]);
  showTable("phases", "Phases", ["Phase", "Mean", "Share", "Least", "Most"], phases);

  const against = report.comparison;
  const changes = against ? [{ ...against, kind: "", name: "step" }, ...against.phases, ...against.operators] : [];
  const rows = changes.map((row) => [
    `${row.kind} ${named(row)}`.trim(),
    nanoseconds(row.before_ns),
    nanoseconds(row.after_ns),
    row.before_ns ? `${row.after_ns < row.before_ns ? "" : "+"}${percent(row.after_ns / row.before_ns - 1)}` : "new",
  ]);
  showTable("comparison", `Against ${against?.baseline}`, ["Time in a step", "Before", "After", "Change"], rows, against?.note);
}

function showProblems(problems) {
  const items = problems.map((problem) => element("li", "caption", problem));
  byId("problems").hidden = !items.length;
  byId("problems").replaceChildren(element("h2", "", "Problems with the input"), element("ul", "", ...items));
}
