// Ranks by steps. Only the rows in view are drawn, so any number of ranks scrolls smoothly.

const HEAT = { left: 62, top: 20, tallest: 420, fewRanks: 32 };

class HeatMap {
  constructor(onChoose) {
    this.canvas = byId("heat");
    this.scroller = byId("heat-scroll");
    this.scroller.addEventListener("scroll", () => this.draw());
    for (const id of ["measure", "order"]) byId(id).addEventListener("change", () => this.arrange());
    this.canvas.addEventListener("click", (event) => {
      const cell = this.cellAt(event);
      if (cell) onChoose(cell.rank, cell.column);
    });
    this.canvas.addEventListener("keydown", (event) => {
      const move = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] }[event.key];
      if (!move) return;
      event.preventDefault();
      const row = clamp(this.rows.indexOf(this.rank) + move[0], 0, this.rows.length - 1);
      onChoose(this.rows[row], clamp(this.column + move[1], 0, this.run.columns.length - 1));
    });
    addTip(this.canvas, (event) => this.describe(this.cellAt(event)));
  }

  show(run) {
    this.run = run;
    const compared = run.cells.some((cell) => cell.excess !== null);
    fillSelect(byId("measure"), [
      ...(compared ? [["excess", "time behind peers"]] : []),
      ["total", "step time"],
      ...run.parts.map((part, at) => [at, shortened(part, 40)]),
    ]);
    byId("order").value = run.ranks.size > HEAT.fewRanks ? "worst" : "rank";
    this.rowHeight = clamp(Math.floor(160 / run.ranks.size), 14, 56);
    this.arrange();
  }

  value(cell) {
    if (this.measure === "excess") return cell.excess === null ? null : Math.max(0, cell.excess);
    return this.measure === "total" ? cell.total : cell.parts[this.measure];
  }

  /** Choose the colour scale and the order of rows, from the steps that are evidence. */
  arrange() {
    const { run } = this;
    this.measure = byId("measure").value;
    const judged = run.cells.filter((cell) => !run.columns[cell.column].excluded);
    const cells = judged.length ? judged : run.cells;
    const values = cells.map((cell) => this.value(cell) ?? 0);
    const step = quantile(cells.map((cell) => cell.total), 0.5);
    this.least = this.measure === "total" ? quantile(values, 0.05) : 0;
    // With a floor, noise stays pale. With a ceiling, one bad step does not wash out the rest.
    this.most = this.least + clamp(quantile(values, 1) - this.least, step * 0.3, step * 1.5);

    const totals = new Map();
    cells.forEach((cell, at) => totals.set(cell.rank, (totals.get(cell.rank) ?? 0) + values[at]));
    this.rows = [...run.ranks.keys()];
    if (byId("order").value === "worst") this.rows.sort((a, b) => (totals.get(b) ?? 0) - (totals.get(a) ?? 0));

    byId("heat-extent").style.height = `${HEAT.top + this.rows.length * this.rowHeight}px`;
    byId("heat-least").textContent = this.least ? duration(this.least) : "0";
    byId("heat-most").textContent = duration(this.most);
    byId("heat-caption").textContent = [
      judged.length && judged.length < run.cells.length ? "Faded steps are no evidence." : "",
      run.columns_left_out ? `${run.columns_left_out.toLocaleString("en")} steps are left out to keep the page small.` : "",
    ].join(" ");
    this.scroller.scrollTop = 0;
    this.draw();
  }

  choose(rank, column) {
    Object.assign(this, { rank, column });
    const top = this.rows.indexOf(rank) * this.rowHeight;
    const room = HEAT.tallest - HEAT.top - this.rowHeight;
    this.scroller.scrollTop = clamp(this.scroller.scrollTop, top - room, top);
    this.draw();
  }

  get columnWidth() {
    return (this.canvas.clientWidth - HEAT.left) / this.run.columns.length;
  }

  cellAt({ offsetX, offsetY }) {
    if (offsetX < HEAT.left || offsetY < HEAT.top) return undefined;
    const row = Math.floor((offsetY - HEAT.top + this.scroller.scrollTop) / this.rowHeight);
    const [from, to] = [0, 1].map((pixel) => Math.floor((offsetX + pixel - HEAT.left) / this.columnWidth));
    // Where several steps share a pixel, the one that was drawn is the highest.
    const cells = this.run.ranks.get(this.rows[row])?.cells.slice(from, Math.max(to, from + 1)) ?? [];
    return cells.filter(Boolean).sort((a, b) => this.value(b) - this.value(a))[0];
  }

  describe(cell) {
    if (!cell) return null;
    const { run } = this;
    const { excluded } = run.columns[cell.column];
    return [
      `${run.rankLabel(cell.rank)}, step ${run.stepLabel(cell.column)}: ${duration(cell.total)}`,
      cell.excess > 0 && `${duration(cell.excess)} behind its peers`,
      cell.trouble.replace("_", "-"),
      excluded && `No evidence: ${excluded}`,
      ...run.parts.map((part, at) => cell.parts[at] > 0 && `${shortened(part, 60)} ${duration(cell.parts[at])}`),
    ];
  }

  palette() {
    const stops = ["cool", "warm", "hot"].map((name) => themeColour(name).match(/\w\w/g).map((hex) => parseInt(hex, 16)));
    return Array.from({ length: 33 }, (_, level) => {
      const [from, to, share] = level <= 16 ? [stops[0], stops[1], level / 16] : [stops[1], stops[2], level / 16 - 1];
      return `rgb(${from.map((channel, at) => Math.round(channel + (to[at] - channel) * share))})`;
    });
  }

  draw() {
    const { run, rowHeight } = this;
    if (!run?.columns.length) return;
    const height = Math.min(HEAT.tallest, HEAT.top + this.rows.length * rowHeight);
    const context = freshContext(this.canvas, height);
    const [ink, muted, bad, panel] = ["ink", "muted", "bad", "panel"].map(themeColour);
    const palette = this.palette();
    const width = this.columnWidth;
    const gap = width > 4 ? 1 : 0;
    const first = Math.floor(this.scroller.scrollTop / rowHeight);

    this.rows.slice(first, first + Math.ceil(height / rowHeight) + 1).forEach((rank, at) => {
      const y = HEAT.top + (first + at) * rowHeight - this.scroller.scrollTop;
      context.fillStyle = run.suspects.has(rank) ? bad : muted;
      context.fillText(`rank ${rank}`, 0, y + rowHeight / 2);
      const cells = run.ranks.get(rank).cells.filter(Boolean);
      if (width < 2) cells.sort((a, b) => this.value(a) - this.value(b));
      for (const cell of cells) {
        const x = HEAT.left + cell.column * width;
        const level = clamp(((this.value(cell) ?? 0) - this.least) / (this.most - this.least || 1), 0, 1);
        context.globalAlpha = run.columns[cell.column].excluded && !cell.trouble ? 0.35 : 1;
        context.fillStyle = palette[Math.round(level * 32)];
        context.fillRect(x, y, Math.max(1, width - gap), rowHeight - 1);
        context.globalAlpha = 1;
        if (cell.trouble) {
          context.fillStyle = ink;
          context.fillText("×", x + width / 2 - 3.5, y + rowHeight / 2);
        }
      }
      if (rank === this.rank) {
        context.strokeStyle = ink;
        context.lineWidth = 2;
        context.strokeRect(HEAT.left + this.column * width + 0.5, y + 0.5, Math.max(2, width - gap - 1), rowHeight - 2);
      }
    });

    context.fillStyle = panel;
    context.fillRect(0, 0, this.canvas.clientWidth, HEAT.top - 1);
    context.fillStyle = muted;
    context.fillText("step", 0, 9);
    const widest = context.measureText(run.stepLabel(run.columns.length - 1)).width;
    for (let column = 0; column < run.columns.length; column += Math.ceil((widest + 22) / width)) {
      const x = HEAT.left + column * width + Math.max(0, (width - widest) / 2);
      if (x + widest <= this.canvas.clientWidth) context.fillText(run.stepLabel(column), x, 9);
    }
  }
}
