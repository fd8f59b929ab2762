// The source pane. Only the lines in sight exist, since XML runs to many thousands.

const LINE_HEIGHT = 20;

const fileOf = (line) => data.source.files.findLast((file) => file.first <= line);
const lineNumber = (line) => line - fileOf(line).first + 1;
const lineName = (line) => `${fileOf(line).name}:${lineNumber(line)}`;

function selectLine(line) {
  const own = [...steps.keys()].filter((index) => steps[index].line === line);
  select({
    title: `Line ${lineNumber(line)}`,
    detail: [element("p", "", `${own.length} steps stem from it.`), stepTable(own.map((it) => [it]))],
    steps: new Set(own),
    lines: new Set([line]),
  });
}

function startSource() {
  const [pane, list, lines] = [byId("source"), byId("source-lines"), data.source.lines];
  const row = (line) => {
    const made = element("div", selection.lines.has(line) ? "code marked" : "code",
      element("span", "number", String(lineNumber(line))), lines[line],
      element("span", "label", selection.labels.get(line) ?? ""));
    made.onclick = () => selectLine(line);
    return made;
  };
  const inSight = () => {
    const first = Math.floor(pane.scrollTop / LINE_HEIGHT);
    return [first, Math.min(lines.length, first + Math.ceil(pane.clientHeight / LINE_HEIGHT) + 1)];
  };
  const fill = () => {
    const [first, end] = inSight();
    list.style.paddingTop = `${first * LINE_HEIGHT}px`;
    list.replaceChildren(...Array.from({ length: end - first }, (_, at) => row(first + at)));
    byId("source-name").textContent = data.source.files
      .filter((file) => file.first < end && file.first >= fileOf(first).first)
      .map((file) => file.name).join(", ");
  };
  list.style.height = `${lines.length * LINE_HEIGHT}px`;
  pane.onscroll = fill;
  new ResizeObserver(fill).observe(pane);
  onSelect(() => {
    const [[first, end], marked] = [inSight(), [...selection.lines]];
    if (marked.length && !marked.some((line) => first <= line && line < end - 2)) {
      pane.scrollTop = (marked[0] - 3) * LINE_HEIGHT;
    }
    fill();
  });
}
