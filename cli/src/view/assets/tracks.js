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

function drawMessages(pen, track, frame) {
  const lines = [];
  for (const bars of track.tiles.filter(Boolean)) {
    for (const [from, to, , delay] of data.chart.edges) {
      const [sender, receiver] = [bars.get(from), bars.get(to)];
      if (!sender || !receiver) continue;
      const arrival = track.clock === "predicted" ? sender.ended + delay : Math.max(receiver.started, sender.ended);
      const line = [frame.x(sender.ended), frame.y(steps[from].lane), frame.x(arrival), frame.y(steps[to].lane)];
      const sighted = [line[1], line[3]].some((y) => y >= frame.top && y <= frame.bottom);
      if (sighted && line[2] >= frame.left && line[0] <= frame.right) lines.push(line);
      if (lines.length > MOST_MESSAGES) {
        return writeText(pen, "zoom in for messages", frame.right - 4, frame.bottom - 8, "right", "text");
      }
    }
  }
  pen.strokeStyle = colour("faint");
  pen.lineWidth = 0.8;
  pen.globalAlpha = clamp(7 / Math.sqrt(lines.length), 0.07, 0.6) * (selection.steps.size ? 0.3 : 1);
  lines.forEach((line) => strokeLine(pen, ...line));
  pen.globalAlpha = 1;
}

function strokeLine(pen, fromX, fromY, toX, toY) {
  pen.beginPath();
  pen.moveTo(fromX, fromY);
  pen.lineTo(toX, toY);
  pen.stroke();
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

/** The selection's arrows, on the first tile. Those of a fault join the middles of their steps. */
function drawSelection(pen, track, frame) {
  const faulty = track.clock === "order";
  pen.strokeStyle = pen.fillStyle = colour(faulty ? "alarm" : "text");
  pen.lineWidth = faulty ? 2 : selection.arrows.length > 40 ? 0.6 : 1.2;
  for (const pair of selection.arrows) {
    const [from, to] = pair.map((step) => track.tiles[0]?.get(step));
    if (!from || !to) continue;
    const point = (bar, time) => [frame.x(faulty ? (bar.started + bar.ended) / 2 : time), frame.y(steps[bar.step].lane)];
    drawArrow(pen, point(from, from.ended), point(to, to.started), Number(faulty), 3 + 4 * pen.lineWidth);
  }
}

function describeBar(track, bar) {
  const step = steps[bar.step];
  const sent = data.chart.edges.filter(([from, , bytes]) => from === bar.step && bytes > 0);
  const awaited = data.chart.edges.filter(([, to]) => to === bar.step).map(([from]) => stepName(steps[from]));
  return [
    stepName(step) + (track.tiles.length > 1 ? `, tile ${bar.tile}` : ""),
    ...abridged(step.text.split("\n"), 8).map((text) => `  ${text.slice(0, 300)}`),
    track.clock !== "order" && `waits ${formatTime(bar.started - bar.began)}, starts at ` +
      `${formatTime(bar.started)}, works ${formatTime(bar.ended - bar.started)}`,
    awaited.length && `needs ${abridged(awaited, 2).join(", ")}`,
    sent.length && `sends ${formatBytes(sent.reduce((sum, edge) => sum + edge[2], 0))}`,
    step.line !== null && lineName(step.line),
  ].filter(Boolean).join("\n");
}
