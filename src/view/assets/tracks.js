// A track gives the steps times: predicted, measured, or merely in order. This draws one.

const KINDS = ["send", "receive", "reduce", "copy", "wait"];
/** More messages than this in sight would only be a grey sheet. */
const MOST_MESSAGES = 12000;

const tracks = data.chart.tracks.map(({ title, clock, bars: rows, critical }) => {
  const bars = rows.map(([step, tile, began, started, ended]) => ({ step, tile, began, started, ended }));
  const [tiles, byLane] = [[], lanes.map(() => [])];
  for (const bar of bars) {
    (tiles[bar.tile] ??= new Map()).set(bar.step, bar);
    byLane[steps[bar.step].lane].push(bar);
  }
  const end = Math.max(greatest(bars, (bar) => bar.ended) || 1, clock === "order" ? 6 : 0);
  return { title, clock, tiles, byLane, end, critical: critical.map(([step, tile]) => tiles[tile].get(step)) };
});

/** The tracks whose times are of the same work: none, or the predicted and the measured. */
const comparedTracks = data.times?.is_comparable ? tracks : [];
const commonTiles = least(comparedTracks.length ? comparedTracks : tracks.slice(0, 1), (track) => track.tiles.length);

/** How long a step waits and works in the tiles that all compared tracks have. */
function timeOf(track, step) {
  const bars = track.tiles.slice(0, commonTiles).flatMap((tile) => tile.get(step) ?? []);
  const total = (from, to) => bars.reduce((sum, bar) => sum + bar[to] - bar[from], 0);
  return { wait: total("began", "started"), work: total("started", "ended") };
}

// In what follows, `frame` maps a time to `x` and a lane to its middle `y`, and has the pane's
// `left`, `right`, `top` and `bottom`, the `laneHeight`, and the lanes from `first` to `last`.

function drawBars(pen, track, frame) {
  const inks = Object.fromEntries(KINDS.map((kind) => [kind, colour(kind)]));
  const height = frame.laneHeight < 3 ? frame.laneHeight : Math.min(frame.laneHeight * 0.72, 20);
  const fill = (kind, from, to, y, thickness) => {
    const [left, right] = [Math.max(frame.x(from), frame.left - 2), Math.min(frame.x(to), frame.right + 2)];
    if (left > right) return;
    pen.fillStyle = inks[kind];
    pen.fillRect(left, y - thickness / 2, right - left > 3 ? right - left - 1 : Math.max(right - left, 1), thickness);
  };
  for (let lane = frame.first; lane <= frame.last; lane++) {
    const y = frame.y(lane);
    for (const bar of track.byLane[lane]) {
      const chosen = selection.steps.has(bar.step);
      pen.globalAlpha = chosen || !selection.steps.size ? 1 : 0.2;
      if (bar.started > bar.began) fill("wait", bar.began, bar.started, y, Math.max(height / 4, 0.5));
      fill(steps[bar.step].kind, bar.started, bar.ended, y, chosen ? Math.max(height, 3) : height);
    }
  }
  pen.globalAlpha = 1;
}

/** Draws the messages and waits that have an end in sight, and says whether they were few enough. */
function drawMessages(pen, track, frame) {
  const lines = [];
  const isSighted = (step) => steps[step].lane >= frame.first && steps[step].lane <= frame.last;
  const add = (bars, { from, to, delay }) => {
    const [sender, receiver] = [bars.get(from), bars.get(to)];
    if (!sender || !receiver) return;
    const arrival = track.clock === "predicted" ? sender.ended + delay : Math.max(receiver.started, sender.ended);
    const [left, right] = [frame.x(sender.ended), frame.x(arrival)];
    if (right >= frame.left && left <= frame.right) lines.push([left, frame.y(steps[from].lane), right, frame.y(steps[to].lane)]);
  };
  for (let lane = frame.first; lane <= frame.last; lane++) {
    for (const { step, tile } of track.byLane[lane]) {
      for (const edge of steps[step].releases) add(track.tiles[tile], edge);
      for (const edge of steps[step].needs) if (!isSighted(edge.from)) add(track.tiles[tile], edge);
      if (lines.length > MOST_MESSAGES) return false;
    }
  }
  pen.strokeStyle = colour("faint");
  pen.lineWidth = 0.8;
  pen.globalAlpha = clamp(7 / Math.sqrt(lines.length), 0.07, 0.6) * (selection.steps.size ? 0.3 : 1);
  lines.forEach((line) => strokeLine(pen, ...line));
  pen.globalAlpha = 1;
  return true;
}

function drawCriticalPath(pen, track, frame) {
  pen.strokeStyle = colour("alarm");
  pen.lineWidth = 1.5;
  pen.lineJoin = "round";
  pen.beginPath();
  for (const bar of track.critical) {
    const y = frame.y(steps[bar.step].lane);
    pen.lineTo(frame.x(bar.started), y);
    pen.lineTo(frame.x(bar.ended), y);
  }
  pen.stroke();
}

/** `bend` bows the arrow to its left, so that two between the same steps stay apart. */
function drawArrow(pen, [fromX, fromY], [toX, toY], bend, head) {
  const length = Math.hypot(toX - fromX, toY - fromY) || 1;
  const bow = bend * Math.min(length / 4, 40) / length;
  const [viaX, viaY] = [(fromX + toX) / 2 + (toY - fromY) * bow, (fromY + toY) / 2 - (toX - fromX) * bow];
  pen.beginPath();
  pen.moveTo(fromX, fromY);
  pen.quadraticCurveTo(viaX, viaY, toX, toY);
  pen.stroke();
  const angle = Math.atan2(toY - viaY, toX - viaX);
  pen.beginPath();
  pen.moveTo(toX, toY);
  for (const side of [-0.4, 0.4]) pen.lineTo(toX - head * Math.cos(angle + side), toY - head * Math.sin(angle + side));
  pen.fill();
}

/** Arrows on the first tile. Those of a fault join the middles of their steps. */
function drawArrows(pen, track, frame, arrows, faulty) {
  pen.strokeStyle = pen.fillStyle = colour(faulty ? "alarm" : "text");
  pen.lineWidth = faulty ? 2 : arrows.length > 40 ? 0.6 : 1.2;
  for (const pair of arrows) {
    const [from, to] = pair.map((step) => track.tiles[0]?.get(step));
    if (!from || !to) continue;
    const point = (bar, time) => [frame.x(faulty ? (bar.started + bar.ended) / 2 : time), frame.y(steps[bar.step].lane)];
    drawArrow(pen, point(from, from.ended), point(to, to.started), Number(faulty), 3 + 4 * pen.lineWidth);
  }
}

/** Frames the step that the arrow keys go on from. */
function drawCursor(pen, track, frame) {
  const bar = track.tiles[0]?.get(selection.step);
  if (!bar) return;
  const [left, height] = [frame.x(bar.started), clamp(frame.laneHeight * 0.72, 3, 20) + 3];
  pen.strokeStyle = colour("text");
  pen.lineWidth = 1.5;
  pen.strokeRect(left - 1.5, frame.y(steps[bar.step].lane) - height / 2, frame.x(bar.ended) - left + 3, height);
}

function describeBar(track, { step: index, tile }) {
  const step = steps[index];
  const times = (comparedTracks.length ? comparedTracks : [track]).map(({ clock, tiles }) => {
    const bar = clock !== "order" && tiles[tile]?.get(index);
    return bar && `${clock}: waits ${formatTime(bar.started - bar.began)}, works ${formatTime(bar.ended - bar.started)}`;
  });
  // The bytes are those of a predicted tile, which is a measured one only if the two are comparable.
  const knowsBytes = track.clock === "predicted" || comparedTracks.length;
  const sent = knowsBytes ? step.releases.reduce((sum, edge) => sum + edge.bytes, 0) : 0;
  return [
    stepName(step) + (track.tiles.length > 1 ? `, tile ${tile}` : ""),
    ...abridged(step.text.split("\n"), 8).map((text) => `  ${clipped(text)}`),
    ...times,
    step.needs.length && `needs ${abridged(step.needs.map((edge) => stepName(steps[edge.from])), 2).join(", ")}`,
    sent && `sends ${formatBytes(sent)}`,
    abridged(linesOf(step).map(lineName), 4).join(", "),
  ].filter(Boolean).join("\n");
}
