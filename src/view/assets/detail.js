// The panel of details: where the time goes, and tables of steps.

const [MOST_ROWS, MOST_TRANSFERS] = [40, 3];

/** A link that chooses a line by `choose`. In one column the source may be outside the window, so it scrolls there. */
const lineLink = (line, text = lineName(line), choose = () => selectLine(line)) => button("link", text, () => {
  choose();
  document.querySelector(".code.marked")?.scrollIntoView({ block: "nearest" });
});

function table(heads, rows) {
  const row = (tag) => (cells) => element("tr", "", ...cells.map((cell) => element(tag, "", ...[cell].flat())));
  return element("table", "", ...(heads.length ? [row("th")(heads)] : []), ...rows.map(row("td")));
}

/** A table that grows on request, since a click can choose a hundred thousand steps. */
function longTable(heads, items, cellsOf, shown = MOST_ROWS) {
  const made = element("div", "", table(items.length ? heads : [], items.slice(0, shown).map(cellsOf)));
  const more = () => made.replaceWith(longTable(heads, items, cellsOf, 4 * shown));
  if (items.length > shown) made.append(element("p", "", button("", `Show more: ${items.length - shown} are left out`, more)));
  return made;
}

/** Each row has a step's `index`, and may have the `transfers` to show of it and a `remark`. */
function stepTable(rows) {
  const cellsOf = ({ index, transfers, remark }) => {
    const [step, texts] = [steps[index], steps[index].text.split("\n")];
    const shown = (transfers?.map((transfer) => texts[transfer]) ?? texts).map(clipped);
    return [
      [swatch(step.kind), button("link", `r${step.rank}.b${step.block}:${step.position}`, () => selectStep(index))],
      ...comparedTracks.map((track) => formatTime(timeOf(track, index).work)),
      [expandable(shown, MOST_TRANSFERS, "\n"), ...(remark ? [element("span", "aside", `  ${remark}`)] : [])],
    ];
  };
  const heads = comparedTracks.length ? ["step", ...comparedTracks.map((track) => track.clock), "work"] : [];
  return longTable(heads, rows, cellsOf);
}

/** A step's waiting and work on each track, over the same tiles. */
function stepTimes(index) {
  const shown = comparedTracks.length ? comparedTracks : tracks.filter((track) => track.clock === "predicted");
  const tiles = data.times?.tiles > 1 ? `over ${counted(commonTiles, "tile")}` : "";
  const row = (part, name) => [name, ...shown.map((track) => formatTime(timeOf(track, index)[part])), tiles];
  return shown.length ? [table(["", ...shown.map((track) => track.clock), ""], [row("wait", "waits"), row("work", "works")])] : [];
}

function selectStep(index, { isInSight } = {}) {
  const step = steps[index];
  const [needed, released] = [step.needs.map((it) => it.from), step.releases.map((it) => it.to)];
  const partners = (title, indices) =>
    (indices.length ? [element("p", "aside", title), stepTable([...new Set(indices)].map((it) => ({ index: it })))] : []);
  const transferCells = (text, transfer) =>
    [expandable(linesOf(step, [transfer]).map((line) => lineLink(line, shortLineName(line))), 3, ", "), clipped(text)];
  if (!isInSight) reveal([index]);
  select({
    title: stepName(step).replace("r", "R"),
    detail: [
      ...stepTimes(index),
      longTable([], [...step.text.split("\n").entries()], ([transfer, text]) => transferCells(text, transfer)),
      ...partners("It waits for:", needed),
      ...partners("It releases:", released),
    ],
    step: index,
    steps: new Set([index, ...needed, ...released]),
    lines: new Set(linesOf(step)),
    arrows: [...step.needs, ...step.releases].map(({ from, to }) => [from, to]),
  });
}

const shortLineName = (line) => (fileOf(line).first ? lineName(line) : `line ${lineNumber(line)}`);

/** What the panel shows while nothing is selected. */
function overview() {
  const { lines, others, launch } = data.times;
  const rows = lines.map(([line, us]) => [us, () => [lineLink(line, shortLineName(line)), clipped(data.source.lines[line].trim())]]);
  if (others > 0) rows.push([others, () => ["", "steps that have no line here"]]);
  rows.push([launch, () => ["", "the launch"]]);
  rows.sort(([one], [other]) => other - one);
  return {
    title: "Where the predicted time goes",
    detail: [
      longTable([], rows, ([us, rest]) => [formatShare(us), formatTime(us), ...rest()]),
      element("p", "aside", "Choose a line, a step, a cell of the traffic or an output chunk, by a click or by Tab and " +
        "the arrow keys. Escape comes back here. In the timeline, the wheel zooms time (in one column, " +
        "with Ctrl), with Shift the rows, and dragging pans."),
    ],
  };
}

function startDetail() {
  const pane = byId("detail");
  let shown;
  onSelect(() => {
    const { title, detail } = selection.title ? selection : data.times ? overview() : chosenFault;
    if (detail === shown) return;
    shown = detail;
    const hadFocus = pane.contains(document.activeElement);
    byId("detail-title").textContent = title;
    pane.replaceChildren(...detail);
    pane.scrollTop = 0;
    if (hadFocus) pane.focus();
  });
}
