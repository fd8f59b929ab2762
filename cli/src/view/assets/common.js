// The page's data, the one selection that all panels show, and small helpers.

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const lanes = data.chart.lanes;
const steps = data.chart.steps.map(([lane, position, kind, line, text]) =>
  ({ lane, position, kind, line, text, rank: lanes[lane][0], block: lanes[lane][1] }));

/** Strings among `children` become text nodes, so nothing from a schedule is ever parsed. */
function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);
const clamp = (value, least, most) => Math.max(least, Math.min(most, value));
const greatest = (items, of) => items.reduce((most, item) => Math.max(most, of(item)), 0);
const shortNumber = (value) => String(Number(value.toPrecision(3)));
const formatTime = (us) => `${us.toFixed(us < 10 ? 3 : 2)} µs`;
const stepName = (step) => `rank ${step.rank} block ${step.block} step ${step.position}`;

function formatBytes(bytes) {
  const power = clamp(Math.floor(Math.log2(bytes) / 10), 0, 4);
  return `${shortNumber(bytes / 1024 ** power)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

function abridged(items, most) {
  return items.length > most ? [...items.slice(0, most), `… ${items.length - most} more`] : items;
}

function swatch(kind) {
  const made = element("span", "swatch");
  made.style.background = `var(--${kind})`;
  return made;
}

/**
 * `steps` and `lines` are sets of indices, `arrows` pairs of steps, and `labels` a map from lines
 * to remarks. `title` and `detail` fill the detail panel. `owner` and `cell` say what was clicked.
 */
let selection;

function select(chosen) {
  selection = { steps: new Set(), lines: new Set(), arrows: [], labels: new Map(), ...chosen };
  document.dispatchEvent(new Event("selected"));
}

const onSelect = (listener) => document.addEventListener("selected", listener);

function showTooltip(event, text) {
  const tooltip = byId("tooltip");
  tooltip.hidden = !text;
  if (!text) return;
  tooltip.textContent = text;
  tooltip.style.left = "0";
  const { offsetWidth: width, offsetHeight: height } = tooltip;
  const below = event.clientY + 16 + height < innerHeight;
  tooltip.style.left = `${Math.min(event.clientX + 14, innerWidth - width - 8)}px`;
  tooltip.style.top = `${below ? event.clientY + 16 : Math.max(0, event.clientY - height - 10)}px`;
}

/** Keeps a canvas sharp and painted. Gives a function that asks for a new picture. */
function paintWith(canvas, paint) {
  let asked = false;
  const frame = () => {
    asked = false;
    const { clientWidth: width, clientHeight: height } = canvas;
    if (!width || !height) return;
    canvas.width = width * devicePixelRatio;
    canvas.height = height * devicePixelRatio;
    const pen = canvas.getContext("2d");
    pen.scale(devicePixelRatio, devicePixelRatio);
    pen.font = "11px system-ui, sans-serif";
    pen.textBaseline = "middle";
    paint(pen, width, height);
  };
  const repaint = () => {
    if (!asked) requestAnimationFrame(frame);
    asked = true;
  };
  new ResizeObserver(repaint).observe(canvas);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", repaint);
  canvas.addEventListener("pointerleave", (event) => showTooltip(event, null));
  onSelect(repaint);
  return repaint;
}

function writeText(pen, text, x, y, align, ink = "faint") {
  pen.fillStyle = colour(ink);
  pen.textAlign = align;
  pen.fillText(text, x, y);
}

/** The least power of two of items, each `size` wide, that leaves `room` for a label. */
const labelStride = (size, room) => 2 ** Math.max(0, Math.ceil(Math.log2(room / size)));
