// The source pane. It holds one sheet of lines at a time, since XML runs to many thousands.

const SHEET_LINES = 600;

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
  const [pane, lines] = [byId("source"), data.source.lines];
  let first = 0;
  const row = (line) => {
    const label = selection.labels.has(line) ? [element("span", "label", selection.labels.get(line))] : [];
    const text = element("span", "text", lines[line].trimStart(), ...label);
    text.style.paddingLeft = `${Math.min(lines[line].replaceAll("\t", "    ").search(/\S|$/), 24) + 2}ch`;
    const made = element("div", selection.lines.has(line) ? "code marked" : "code",
      element("span", "number", String(lineNumber(line))), text);
    if (line > 0 && lineNumber(line) === 1) made.dataset.file = fileOf(line).name;
    made.onclick = () => selectLine(line);
    return made;
  };
  const turn = (text, to) => {
    const made = element("button", "", text);
    made.onclick = () => {
      fill(to);
      pane.scrollTop = text.startsWith("Earlier") ? pane.scrollHeight : 0;
    };
    return made;
  };
  const fill = (from) => {
    first = Math.max(0, from);
    const end = Math.min(lines.length, first + SHEET_LINES);
    pane.replaceChildren(
      ...(first > 0 ? [turn("Earlier lines", first - SHEET_LINES)] : []),
      ...Array.from({ length: end - first }, (_, at) => row(first + at)),
      ...(end < lines.length ? [turn("Later lines", end)] : []));
    byId("source-name").textContent = data.source.files
      .filter((file) => file.first < end && file.first >= fileOf(first).first)
      .map((file) => file.name).join(", ");
  };
  onSelect(() => {
    const [marked] = selection.lines;
    const onSheet = marked === undefined || (first <= marked && marked < first + SHEET_LINES);
    fill(onSheet ? first : marked - SHEET_LINES / 2);
    pane.querySelector(".marked")?.scrollIntoView({ block: onSheet ? "nearest" : "center" });
  });
}
