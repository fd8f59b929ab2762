// The one selection that all panels show, and small helpers.

/** Strings among `children` become text nodes, so nothing from a schedule is ever parsed. */
function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

function button(className, label, act) {
  const made = element("button", className, label);
  made.type = "button";
  made.onclick = act;
  return made;
}

/** The rows and columns that each arrow key moves by. */
const ARROWS = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] };

/** `actionFor` gives what a key does, or nothing for a key that stays the browser's. */
function onKeys(target, actionFor) {
  target.addEventListener("keydown", (event) => {
    const action = !(event.ctrlKey || event.altKey || event.metaKey) && actionFor(event);
    if (!action) return;
    event.preventDefault();
    action();
  });
}

const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);
const clamp = (value, least, most) => Math.max(least, Math.min(most, value));
const greatest = (items, of) => items.reduce((most, item) => Math.max(most, of(item)), 0);
const least = (items, of) => items.reduce((low, item) => Math.min(low, of(item)), Infinity);
const shortNumber = (value) => String(Number(value.toPrecision(value < 1000 ? 3 : 4)));
const formatTime = (us) => `${us.toFixed(2)} µs`;
const formatShare = (us) => `${(100 * us / (data.times.total || 1)).toFixed(0)}%`;
const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
const clipped = (text) => (text.length > 300 ? `${text.slice(0, 300)} …` : text);

function formatBytes(bytes) {
  const power = clamp(Math.floor(Math.log2(bytes) / 10), 0, 4);
  return `${shortNumber(bytes / 1024 ** power)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

const joined = (items, joint = ", ") => items.flatMap((item, at) => (at ? [joint, item] : [item]));

/** For a tooltip, which cannot be clicked. */
function abridged(items, most) {
  return items.length > most ? [...items.slice(0, most), `… ${items.length - most} more`] : items;
}

/** One element with the first `most` of `items` and a button for the rest, with `joint` between them. */
function expandable(items, most, joint) {
  const made = element("span", "", ...joined(items.slice(0, most), joint));
  const more = button("link more", `… ${items.length - most} more`, () => {
    made.replaceWith(expandable(items, 64 * most, joint));
    byId("detail").focus();
  });
  if (items.length > most) made.append(joint, more);
  return made;
}

/** As in the style sheet. */
const isOneColumn = () => matchMedia("(max-width: 999px)").matches;

function swatch(kind) {
  const made = element("span", "swatch");
  made.style.background = `var(--${kind})`;
  return made;
}

/**
 * `steps` and `lines` are sets of indices, and `arrows` pairs of steps. `title` and `detail` fill the
 * detail panel. `step`, or the grid `owner` and its `place`, say where the arrow keys go on from.
 */
let selection;

function select(chosen) {
  selection = { steps: new Set(), lines: new Set(), arrows: [], ...chosen };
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

function strokeLine(pen, fromX, fromY, toX, toY) {
  pen.beginPath();
  pen.moveTo(fromX, fromY);
  pen.lineTo(toX, toY);
  pen.stroke();
}

function writeText(pen, text, x, y, align, ink = "faint") {
  pen.fillStyle = colour(ink);
  pen.textAlign = align;
  pen.fillText(text, x, y);
}

/** The least power of two of items, each `size` wide, that leaves `room` for a label. */
const labelStride = (size, room) => 2 ** Math.max(0, Math.ceil(Math.log2(room / size)));
