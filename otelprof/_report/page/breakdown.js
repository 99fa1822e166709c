// A stacked bar of phases for each rank, or for the ranks that stand out among many.

const MOST_STACKS = 16;

function ranksToStack(run) {
  const all = run.report.ranks;
  if (all.length <= MOST_STACKS) return all.map((times) => ({ ...times, label: `rank ${times.rank}` }));
  const waited = (times) => times.phases_ns.collective ?? -times.step_ns;
  const ordered = all.toSorted(
    (a, b) => run.suspects.has(b.rank) - run.suspects.has(a.rank) || waited(a) - waited(b),
  );
  const mean = {
    label: "mean",
    phases_ns: Object.fromEntries(run.report.phases.map((share) => [share.phase, share.mean_ns])),
  };
  return [mean, ...ordered.slice(0, MOST_STACKS - 1).map((times) => ({ ...times, label: `rank ${times.rank}` }))];
}

function showBreakdown(run) {
  const parts = run.report.phases.map((share) => share.phase);
  const rows = ranksToStack(run);
  const length = (row) => sum(parts.map((part) => row.phases_ns[part]));
  const longest = Math.max(1, ...rows.map(length));
  const stacks = byId("stacks");
  stacks.style.setProperty("--row", `${clamp(Math.floor(130 / rows.length), 14, 44)}px`);
  stacks.replaceChildren();
  for (const row of rows) {
    const pieces = parts.map((part) => {
      const piece = element("div");
      piece.style.width = `${(100 * row.phases_ns[part]) / longest}%`;
      piece.style.background = partColour(part);
      addTip(piece, () => [`${row.label}: ${part}`, nanoseconds(row.phases_ns[part])]);
      return piece;
    });
    stacks.append(
      element("span", run.suspects.has(row.rank) ? "suspect" : "", row.label),
      element("div", "stack", ...pieces),
      element("span", "", nanoseconds(length(row))),
    );
  }
  byId("stacks-caption").textContent =
    rows.length < run.report.ranks.length ? "The mean, and the ranks that wait least" : "Mean of each rank's steps";
  byId("legend").replaceChildren(
    ...run.report.phases.map(({ phase, share }) => {
      const swatch = element("span", "swatch");
      swatch.style.background = partColour(phase);
      return element("li", "", swatch, `${shortened(phase, 40)} ${percent(share)}`);
    }),
  );
}
