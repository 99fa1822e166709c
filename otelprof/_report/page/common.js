"use strict";

// A profile's text reaches the page only through `textContent` and the canvas, never as markup.

const byId = (id) => document.getElementById(id);

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

function fillSelect(select, choices) {
  select.replaceChildren();
  for (const [value, label] of choices) select.append(new Option(label, value));
}

function duration(microseconds, digits = 3) {
  const units = [["s", 1e6], ["ms", 1e3], ["µs", 1]];
  const [unit, size] = units.find(([, size]) => Math.abs(microseconds) >= size) ?? units[2];
  return `${Number((microseconds / size).toPrecision(digits))} ${unit}`;
}

const nanoseconds = (ns) => duration(ns / 1000);
const percent = (share) => `${Math.round(share * 100)}%`;
const sum = (values) => values.reduce((total, value) => total + value, 0);
const clamp = (value, least, most) => Math.max(least, Math.min(most, value));
const shortened = (text, most) => (text.length > most ? `${text.slice(0, most - 1)}…` : text);

function quantile(values, share) {
  const ordered = Float64Array.from(values).sort();
  return ordered.length ? ordered[Math.floor((ordered.length - 1) * share)] : 0;
}

const PHASE_COLOURS = new Map([
  ["data", "#f0a23b"],
  ["forward", "#6b9bf0"],
  ["backward", "#a58af0"],
  ["optimizer", "#4fc0a0"],
  ["collective", "#b4bdcc"],
  ["gc", "#ef7b72"],
  ["compile", "#e88ac4"],
  ["checkpoint", "#c9b458"],
  ["jit", "#5fb0d9"],
  ["operators", "#7fc4de"],
  ["between_steps", "#cdb49b"],
  ["other", "#dde1e8"],
]);

function hue(text) {
  let hash = 7;
  for (let at = 0; at < text.length; at++) hash = (hash * 31 + text.charCodeAt(at)) % 3600;
  return hash % 360;
}

const partColour = (part) => PHASE_COLOURS.get(part) ?? `hsl(${hue(part)} 48% 68%)`;
const themeColour = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`).trim();

/** Size a canvas for the screen's density, and return a context that draws in CSS pixels. */
function freshContext(canvas, height) {
  canvas.style.height = `${height}px`;
  canvas.width = Math.round(canvas.clientWidth * devicePixelRatio);
  canvas.height = Math.round(height * devicePixelRatio);
  const context = canvas.getContext("2d");
  context.scale(devicePixelRatio, devicePixelRatio);
  context.font = `11.5px ${getComputedStyle(document.body).fontFamily}`;
  context.textBaseline = "middle";
  return context;
}

/** Show the lines that `describe(event)` gives beside the pointer, while it gives any. */
function addTip(target, describe) {
  const tip = byId("tip");
  target.addEventListener("pointerleave", () => (tip.hidden = true));
  target.addEventListener("pointermove", (event) => {
    const lines = describe(event)?.filter(Boolean);
    tip.hidden = !lines;
    if (!lines) return;
    tip.replaceChildren(...lines.map((line) => element("div", "", line)));
    const below = event.clientY + 16 + tip.offsetHeight < innerHeight;
    tip.style.left = `${clamp(event.clientX + 12, 0, innerWidth - tip.offsetWidth - 20)}px`;
    tip.style.top = `${below ? event.clientY + 16 : event.clientY - tip.offsetHeight - 10}px`;
  });
}

/** One run's data, indexed by rank and column. */
class Run {
  constructor(page) {
    Object.assign(this, page);
    this.columns = page.columns.map(([step, lap, excluded]) => ({ step, lap, excluded }));
    this.styles = page.styles.map(([name, kind, lane, phase, detail]) => ({
      name, kind, lane, phase, detail,
    }));
    this.ranks = new Map(page.ranks.map(([rank, host, role]) => [rank, { host, role, cells: [] }]));
    this.cells = page.cells.map(([rank, column, excess, parts, trouble, spans, totalSpans]) => ({
      rank, column, excess, parts, trouble, spans, totalSpans, total: sum(parts),
    }));
    for (const cell of this.cells) this.ranks.get(cell.rank).cells[cell.column] = cell;
    this.suspects = new Set(page.findings.map((finding) => finding.rank));
  }

  cell(rank, column) {
    return this.ranks.get(rank)?.cells[column];
  }

  rankLabel(rank) {
    const { host, role } = this.ranks.get(rank);
    const known = [role, host].filter(Boolean).join(", ");
    return known ? `Rank ${rank} (${known})` : `Rank ${rank}`;
  }

  stepLabel(column) {
    const { step, lap } = this.columns[column];
    if (step === null) return "all";
    return lap ? `${step} (lap ${lap + 1})` : `${step}`;
  }
}
