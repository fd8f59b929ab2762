// The timeline: a pane for each track, side by side, with one zoom and one set of lanes.

const [GUTTER, HEADING, PANE_GAP, TALLEST_LANE] = [74, 38, 14, 56];

/** What is in sight, as fractions of all time and of all lanes. */
const sight = { time: { from: 0, span: 1 }, lanes: { from: 0, span: 1 } };

function moveSight(axis, from, span) {
  axis.span = clamp(span, axis === sight.time ? 1e-7 : Math.min(1, 6 / lanes.length), 1);
  axis.from = clamp(from, 0, 1 - axis.span);
}

/** Keeps the point at fraction `at` of the sight where it is. */
function zoomSight(axis, factor, at) {
  const point = axis.from + at * axis.span;
  moveSight(axis, 0, axis.span / factor);
  moveSight(axis, point - at * axis.span, axis.span);
}

const paneEnd = (track) => (byId("same-scale").checked ? greatest(tracks, (it) => it.end) : track.end);

function paneFrames() {
  const { clientWidth: width, clientHeight: bottom } = byId("timeline");
  const paneWidth = (width - GUTTER) / tracks.length - PANE_GAP;
  const laneHeight = Math.min((bottom - HEADING - 4) / (lanes.length * sight.lanes.span), TALLEST_LANE);
  const topLane = sight.lanes.from * lanes.length;
  const laneAt = (y) => Math.floor(topLane + (y - HEADING) / laneHeight);
  return tracks.map((track, index) => {
    const left = GUTTER + index * (paneWidth + PANE_GAP);
    const end = paneEnd(track);
    const [from, span] = [sight.time.from * end, sight.time.span * end];
    return {
      track, left, right: left + paneWidth, top: HEADING, bottom, laneHeight, laneAt, from, span,
      first: laneAt(HEADING), last: Math.min(laneAt(bottom), lanes.length - 1),
      x: (time) => left + (time - from) / span * paneWidth,
      y: (lane) => HEADING + (lane + 0.5 - topLane) * laneHeight,
    };
  });
}

function drawLanes(pen, frame, width) {
  const stride = labelStride(frame.laneHeight * lanes.length / data.ranks, 15);
  let free = frame.top;
  for (let lane = frame.first; lane <= frame.last; lane++) {
    const [[rank, block], y] = [lanes[lane], frame.y(lane)];
    if (rank % 2) {
      pen.fillStyle = colour("stripe");
      pen.fillRect(GUTTER, y - frame.laneHeight / 2, width, frame.laneHeight + 0.5);
    }
    const opens = lane === frame.first || lanes[lane - 1][0] !== rank;
    const labelY = Math.max(y, frame.top + 5);
    if (opens && rank % stride === 0 && labelY >= free) {
      writeText(pen, `rank ${rank}`, 8, labelY, "left");
      free = labelY + 13;
    }
    const alone = block === 0 && lanes[lane + 1]?.[0] !== rank;
    if (frame.laneHeight >= 11 && !alone) writeText(pen, `b${block}`, GUTTER - 2, y, "right");
  }
}

function drawAxis(pen, frame) {
  const inOrder = frame.track.clock === "order";
  const finest = Math.max(frame.span * 70 / (frame.right - frame.left), inOrder ? 1 : 0);
  const power = 10 ** Math.floor(Math.log10(finest));
  const stride = [1, 2, 5, 10].map((it) => it * power).find((it) => it >= finest);
  writeText(pen, frame.track.title + (inOrder ? "" : " (µs)"), frame.left, 12, "left", "text");
  pen.strokeStyle = colour("line");
  pen.lineWidth = 1;
  for (let tick = Math.ceil(frame.from / stride); tick * stride < frame.from + frame.span; tick++) {
    const x = Math.round(frame.x(tick * stride)) + 0.5;
    strokeLine(pen, x, 23, x, frame.bottom);
    writeText(pen, String(Number((tick * stride).toPrecision(10))), x + 4, 29, "left");
  }
}

function within(pen, left, top, right, bottom, draw) {
  pen.save();
  pen.beginPath();
  pen.rect(left, top, right - left, bottom - top);
  pen.clip();
  draw();
  pen.restore();
}

function paintTimeline(pen, width, height) {
  const panes = paneFrames();
  let hidesMessages = false;
  within(pen, 0, HEADING, width, height, () => drawLanes(pen, panes[0], width));
  for (const frame of panes) {
    within(pen, frame.left, 0, frame.right, height, () => drawAxis(pen, frame));
    within(pen, frame.left, frame.top, frame.right, height, () => {
      if (byId("show-messages").checked && !drawMessages(pen, frame.track, frame)) hidesMessages = true;
      drawBars(pen, frame.track, frame);
      if (byId("show-critical").checked && !selection.steps.size) drawCriticalPath(pen, frame.track, frame);
      drawArrows(pen, frame.track, frame, selection.arrows, false);
      drawArrows(pen, frame.track, frame, chosenFault.arrows, true);
      drawCursor(pen, frame.track, frame);
    });
  }
  const note = hidesMessages ? "Messages are hidden, as too many are in sight. Zoom in, or choose a step." : "";
  if (byId("timeline-note").textContent !== note) byId("timeline-note").textContent = note;
}

const frameAt = (event) => paneFrames().findLast((frame, index) => !index || frame.left <= event.offsetX);

/** The bar nearest the pointer, within two pixels, with its track. A step's work wins over its neighbour's wait. */
function barAt(event) {
  const [frame, x] = [frameAt(event), event.offsetX];
  const inPane = event.offsetY >= HEADING && x >= frame.left;
  const bars = (inPane && frame.track.byLane[frame.laneAt(event.offsetY)]) || [];
  const nearest = (start) => {
    const hits = bars.flatMap((bar) => {
      const [left, right] = [frame.x(bar[start]), frame.x(bar.ended)];
      const fromMiddle = Math.abs(x - (left + right) / 2);
      // A bar is drawn at least a pixel wide, so thin ones overlap. Then the nearest middle decides.
      const miss = Math.max(0, fromMiddle - Math.max(right - left, 1) / 2);
      return miss <= 2 ? [{ bar, miss, fromMiddle }] : [];
    });
    return hits.sort((a, b) => a.miss - b.miss || a.fromMiddle - b.fromMiddle)[0]?.bar;
  };
  return [frame.track, nearest("started") ?? nearest("began")];
}

/** Moves the sight as little as it must to hold the first tile of these steps. */
function reveal(chosen) {
  const bars = chosen.flatMap((step) => tracks[0].tiles[0]?.get(step) ?? []);
  const hold = (axis, low, high) => {
    const span = Math.max(axis.span, high - low);
    moveSight(axis, clamp(axis.from, high - span, low), span);
  };
  if (!bars.length) return;
  const [lane, end] = [(bar) => steps[bar.step].lane, paneEnd(tracks[0])];
  hold(sight.lanes, least(bars, lane) / lanes.length, (greatest(bars, lane) + 1) / lanes.length);
  hold(sight.time, least(bars, (bar) => bar.started) / end, greatest(bars, (bar) => bar.ended) / end);
}

/** Zooms a track in program order in on these steps. */
function closeIn(chosen) {
  const fit = (axis, of, all, fewest) => {
    const [low, high] = [least(chosen, of), greatest(chosen, of) + 1];
    const span = Math.max(high - low + 2, fewest);
    moveSight(axis, ((low + high) / 2 - span / 2) / all, span / all);
  };
  fit(sight.lanes, (step) => steps[step].lane, lanes.length, 24);
  fit(sight.time, (step) => steps[step].position, tracks[0].end, 16);
}

/** The step that an arrow key leads to: along the lane, or to the same position in the next lane. */
function neighbour([down, across]) {
  const [first = 0] = selection.steps;
  if (selection.step === undefined) return first;
  const { lane, position } = steps[selection.step];
  const wanted = clamp(lane + down, 0, lanes.length - 1);
  return steps.findLastIndex((step) => step.lane === wanted && step.position <= Math.max(0, position + across));
}

function startTimeline() {
  const canvas = byId("timeline");
  const repaint = paintWith(canvas, paintTimeline);
  const then = (act) => (event) => { act(event); repaint(); };
  const zoomBoth = (factor) => then(() => {
    Object.values(sight).forEach((axis) => zoomSight(axis, factor, 0.5));
    reveal([selection.step]);
  });
  let [dragged, pressed] = [0, undefined];

  canvas.addEventListener("wheel", then((event) => {
    // In one column the page scrolls, and a wheel that the timeline kept would trap the reader there.
    if (isOneColumn() && !event.ctrlKey && !event.shiftKey) return;
    event.preventDefault();
    const [frame, factor] = [frameAt(event), Math.exp(-clamp(event.deltaY || event.deltaX, -120, 120) / 400)];
    if (event.shiftKey || event.offsetX < GUTTER) {
      zoomSight(sight.lanes, factor, (event.offsetY - frame.top) / (frame.bottom - frame.top));
    } else {
      zoomSight(sight.time, factor, (event.offsetX - frame.left) / (frame.right - frame.left));
    }
  }), { passive: false });
  canvas.onpointerdown = (event) => {
    // A click's own position is rounded to a pixel, which may hold several bars.
    [dragged, pressed] = [0, barAt(event)[1]];
    canvas.setPointerCapture(event.pointerId);
  };
  canvas.onpointermove = (event) => {
    const [track, bar] = event.buttons ? [] : barAt(event);
    showTooltip(event, bar && describeBar(track, bar));
    if (!event.buttons) return;
    const [frame, { time, lanes: rows }] = [frameAt(event), sight];
    dragged += Math.hypot(event.movementX, event.movementY);
    moveSight(time, time.from - event.movementX / (frame.right - frame.left) * time.span, time.span);
    moveSight(rows, rows.from - event.movementY / frame.laneHeight / lanes.length, rows.span);
    repaint();
  };
  canvas.onclick = () => {
    if (dragged > 4) return;
    if (pressed) selectStep(pressed.step, { isInSight: true });
    else select({});
  };
  onKeys(canvas, ({ key }) => {
    const factor = { "+": 2, "=": 2, "-": 0.5, 0: 0 }[key];
    if (factor === undefined) return ARROWS[key] && (() => selectStep(neighbour(ARROWS[key])));
    return zoomBoth(factor);
  });
  canvas.ondblclick = byId("fit").onclick = zoomBoth(0);
  byId("zoom-in").onclick = zoomBoth(2);
  byId("zoom-out").onclick = zoomBoth(0.5);
  for (const id of ["same-scale", "show-messages", "show-critical"]) byId(id).onchange = repaint;

  const ends = tracks.map((track) => track.end);
  byId("same-scale").checked = Math.max(...ends) < 4 * Math.min(...ends);
  byId("same-scale-label").hidden = tracks.length < 2;
  byId("legend").append(...KINDS.map((kind) => element("span", "", swatch(kind), kind)));
}
