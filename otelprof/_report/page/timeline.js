// One step on two ranks. Each starts at its own zero, because hosts' clocks need not agree.

const TIMELINE = { left: 150, axis: 22, row: 18, deepest: 24, mostRows: 160, narrowest: 0.5 };

function spanColour(style) {
  if (style.kind === "error") return "#ef7b72";
  if (style.phase) return partColour(style.phase);
  return style.kind === "range" ? partColour(style.name) : `hsl(${hue(style.name)} 42% 80%)`;
}

/** A cell's spans in rows by lane: each goes in the first row that is free when it starts. */
function packLanes(run, cell) {
  const spans = [];
  for (let at = 0; at < cell.spans.length; at += 3) {
    const [style, start, length] = cell.spans.slice(at, at + 3);
    spans.push({ style: run.styles[style], start, length, end: start + length });
  }
  spans.sort((a, b) => a.start - b.start || b.length - a.length);
  const lanes = new Map();
  for (const span of spans) {
    if (!lanes.has(span.style.lane)) lanes.set(span.style.lane, []);
    const rows = lanes.get(span.style.lane);
    const free = rows.find((row) => row.at(-1).end <= span.start + 0.02);
    if (free) free.push(span);
    else if (rows.length < TIMELINE.deepest) rows.push([span]);
  }
  return lanes;
}

class Timeline {
  constructor() {
    const canvas = (this.canvas = byId("timeline"));
    byId("zoom-in").addEventListener("click", () => this.zoom(0.5));
    byId("zoom-out").addEventListener("click", () => this.zoom(2));
    byId("zoom-reset").addEventListener("click", () => this.zoomTo(...this.whole));
    canvas.addEventListener("wheel", (event) => this.onWheel(event), { passive: false });
    canvas.addEventListener("pointerdown", (event) => canvas.setPointerCapture(event.pointerId));
    canvas.addEventListener("pointermove", (event) => {
      if (canvas.hasPointerCapture(event.pointerId)) this.pan(-event.movementX / this.width);
    });
    canvas.addEventListener("dblclick", (event) => {
      const span = this.spanAt(event);
      if (span) this.zoomTo(span.start - span.length / 10, span.end + span.length / 10);
    });
    canvas.addEventListener("keydown", (event) => {
      const factor = { "+": 0.5, "=": 0.5, "-": 2 }[event.key];
      const shift = { ArrowLeft: -0.2, ArrowRight: 0.2 }[event.key];
      if (factor) this.zoom(factor);
      if (shift) this.pan(shift);
      if (factor || shift) event.preventDefault();
    });
    addTip(canvas, (event) => {
      const span = this.spanAt(event);
      if (!span) return null;
      const { name, kind, detail } = span.style;
      return [name, `${kind}, ${duration(span.length)}, starting at ${duration(span.start, 5)}`, detail];
    });
  }

  show(run, column, ranks) {
    this.rows = [];
    let [first, last, drawn, total] = [0, 1, 0, 0];
    for (const rank of ranks) {
      const cell = run.cell(rank, column);
      const length = cell ? duration(cell.total) : "did not ship this step";
      this.rows.push({ title: `${run.rankLabel(rank)}: ${length}`, suspect: run.suspects.has(rank), spans: [] });
      if (!cell) continue;
      last = Math.max(last, cell.total);
      total += cell.totalSpans;
      const rows = [...packLanes(run, cell)].flatMap(([lane, rows]) =>
        rows.map((spans, depth) => ({ lane: depth ? "" : lane, spans })),
      );
      for (const row of rows.slice(0, TIMELINE.mostRows)) {
        this.rows.push(row);
        first = Math.min(first, row.spans[0].start);
        last = Math.max(last, row.spans.at(-1).end);
        drawn += row.spans.length;
      }
      if (!rows.length) this.rows.push(this.totalsRow(run, cell));
    }
    byId("timeline-caption").textContent =
      (drawn < total ? `${drawn.toLocaleString("en")} of ${total.toLocaleString("en")} spans are drawn. ` : "") +
      "Drag to pan. To zoom, double-click a span, or hold Ctrl and scroll.";
    this.whole = [first, last];
    this.zoomTo(first, last);
  }

  /** For a step whose spans are not in the page. */
  totalsRow(run, cell) {
    let end = 0;
    const spans = run.parts.map((name, at) => {
      const style = { name, kind: "total", phase: name, detail: "Totals are not in the order of time." };
      return { style, start: end, length: cell.parts[at], end: (end += cell.parts[at]) };
    });
    return { lane: "totals", spans: spans.filter((span) => span.length > 0) };
  }

  get width() {
    return this.canvas.clientWidth - TIMELINE.left;
  }

  zoomTo(from, to) {
    const [first, last] = this.whole;
    const length = Math.min(Math.max(to - from, TIMELINE.narrowest), last - first);
    this.from = clamp(from, first, last - length);
    this.to = this.from + length;
    byId("timeline-window").textContent = `Showing ${duration(length)} from ${this.from ? duration(this.from, 5) : "the start"}.`;
    this.draw();
  }

  zoom(factor, around = 0.5) {
    const length = this.to - this.from;
    const from = this.from + length * around * (1 - factor);
    if (factor > 1 || length > TIMELINE.narrowest) this.zoomTo(from, from + length * factor);
  }

  pan(share) {
    const shift = (this.to - this.from) * share;
    this.zoomTo(this.from + shift, this.to + shift);
  }

  onWheel(event) {
    // A plain wheel scrolls the page, until the timeline has been clicked.
    const zooms = event.ctrlKey || event.metaKey || document.activeElement === this.canvas;
    if (Math.abs(event.deltaX) > Math.abs(event.deltaY)) this.pan(event.deltaX / this.width);
    else if (zooms) this.zoom(1.003 ** event.deltaY, clamp((event.offsetX - TIMELINE.left) / this.width, 0, 1));
    else return;
    event.preventDefault();
  }

  spanAt({ offsetX, offsetY }) {
    const pixel = (this.to - this.from) / this.width;
    const time = this.from + (offsetX - TIMELINE.left) * pixel;
    const row = this.rows[Math.floor((offsetY - TIMELINE.axis) / TIMELINE.row)];
    if (offsetX < TIMELINE.left) return undefined;
    return row?.spans.find((span) => span.start - pixel <= time && time <= span.end + pixel);
  }

  drawAxis(context, height, x) {
    const rough = ((this.to - this.from) * 110) / this.width;
    const power = 10 ** Math.floor(Math.log10(rough));
    const tick = [1, 2, 5, 10].find((times) => times * power >= rough) * power;
    const [line, muted] = ["line", "muted"].map(themeColour);
    for (let at = Math.ceil(this.from / tick); at * tick < this.to; at++) {
      context.fillStyle = line;
      context.fillRect(Math.round(x(at * tick)), 2, 1, height);
      context.fillStyle = muted;
      context.fillText(at ? duration(at * tick, 9) : "0", x(at * tick) + 4, 9);
    }
  }

  draw() {
    if (!this.rows) return;
    const height = TIMELINE.axis + this.rows.length * TIMELINE.row;
    const context = freshContext(this.canvas, height);
    const { width } = this;
    if (width <= 0) return;
    const x = (time) => TIMELINE.left + ((time - this.from) / (this.to - this.from)) * width;
    const [ink, muted, bad, page] = ["ink", "muted", "bad", "page"].map(themeColour);
    const { font } = context;
    this.drawAxis(context, height, x);
    this.rows.forEach((row, at) => {
      const y = TIMELINE.axis + at * TIMELINE.row;
      const middle = y + TIMELINE.row / 2;
      if (row.title) {
        context.fillStyle = page;
        context.fillRect(0, y, TIMELINE.left + width, TIMELINE.row - 1);
        context.font = `600 ${font}`;
        context.fillStyle = row.suspect ? bad : ink;
        context.fillText(row.title, 6, middle);
        context.font = font;
        return;
      }
      context.fillStyle = muted;
      context.fillText(shortened(row.lane, 22), 6, middle, TIMELINE.left - 12);
      for (const span of row.spans) {
        if (span.end < this.from || span.start > this.to) continue;
        const left = x(Math.max(span.start, this.from));
        const length = x(Math.min(span.end, this.to)) - left;
        context.fillStyle = span.style.colour ??= spanColour(span.style);
        context.fillRect(left, y, Math.max(0.6, length - 0.5), TIMELINE.row - 1);
        if (length < 30) continue;
        context.fillStyle = "#151a26";
        context.fillText(shortened(span.style.name, Math.floor((length - 8) / 6.2)), left + 4, middle, length - 8);
      }
    });
  }
}
