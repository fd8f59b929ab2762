// The source pane. It holds one sheet of lines at a time, since XML runs to many thousands.

const SHEET_LINES = 600;

const ROLES = {
  sends: "Sent by", computes: "Added or copied by", receives: "Received by",
  absorbs: "Its own copy was needless, and its effect is had by", waits: "Waited for by",
};

/** The steps with transfers that stem from `line`, as rows for `stepTable`, and their number by role. */
function workOf(line) {
  const rolesOf = origins.map((statements) => statements.filter((it) => it[0] === line).map((it) => it[1]));
  const [rows, byRole] = [[], new Map(Object.keys(ROLES).map((role) => [role, new Set()]))];
  steps.forEach((step, index) => {
    const own = [...new Set(step.origins)].filter((origin) => rolesOf[origin].length);
    for (const role of own.flatMap((origin) => rolesOf[origin])) byRole.get(role).add(step);
    const transfers = own.length ? [...step.origins.keys()].filter((transfer) => rolesOf[step.origins[transfer]].length) : [];
    if (transfers.length) rows.push({ index, transfers });
  });
  return { rows, byRole };
}

function selectLine(line) {
  const { rows, byRole } = workOf(line);
  const summary = [...byRole].filter(([, own]) => own.size).map(([role, own]) =>
    `${ROLES[role]} ${counted(own.size, "step")} on ${counted(new Set([...own].map((it) => it.rank)).size, "rank")}.`);
  if (!rows.length) summary.push("No step stems from this line.");
  if (lineTimes.has(line)) {
    summary.unshift(`It takes ${formatTime(lineTimes.get(line))}, ${formatShare(lineTimes.get(line))} of the predicted time.`);
  } else if (rows.length && data.times) {
    summary.unshift(fileOf(line).first ? "Its time counts for the line that calls it." : "It adds nothing to the critical path.");
  }
  select({
    title: fileOf(line).first ? lineName(line) : `Line ${lineNumber(line)}`,
    detail: [element("p", "", summary.join(" ")), stepTable(rows)],
    steps: new Set(rows.map((row) => row.index)),
    lines: new Set([line]),
  });
}

function shareCell(line) {
  const cell = element("span", "share", lineTimes.has(line) ? formatShare(lineTimes.get(line)) : "");
  const width = `${100 * (lineTimes.get(line) ?? 0) / data.times.total}%`;
  cell.style.background = `linear-gradient(to right, var(--heat) ${width}, transparent ${width})`;
  return cell;
}

function sourceRow(line) {
  const [written, cut] = [data.source.lines[line], data.source.cut[line]];
  const text = element("span", "text", written.trimStart());
  if (cut) text.append(element("span", "cut", ` … ${counted(cut, "more character")} cut`));
  if (chosenFault.labels.get(line)) text.append(element("span", "label", chosenFault.labels.get(line)));
  text.style.paddingLeft = `${Math.min(written.replaceAll("\t", "    ").search(/\S|$/), 24) + 3}ch`;
  const row = element("div", "code", element("span", "number", String(lineNumber(line))), text);
  if (data.times) row.prepend(shareCell(line));
  row.classList.toggle("faulty", chosenFault.labels.has(line));
  if (line > 0 && lineNumber(line) === 1) row.dataset.file = fileOf(line).name;
  row.onclick = () => selectLine(line);
  return row;
}

function startSource() {
  const [pane, count] = [byId("source"), data.source.lines.length];
  let [first, rows, shownFault] = [0, [], null];
  const mark = () => rows.forEach((row, at) => row.classList.toggle("marked", selection.lines.has(first + at)));
  const turn = (text, to) => button("", text, () => {
    fill(to);
    mark();
    pane.focus();
    pane.scrollTop = text.startsWith("Earlier") ? pane.scrollHeight : 0;
  });
  const fill = (from) => {
    [first, shownFault] = [Math.max(0, from), chosenFault];
    const end = Math.min(count, first + SHEET_LINES);
    rows = Array.from({ length: end - first }, (_, at) => sourceRow(first + at));
    pane.replaceChildren(
      ...(first > 0 ? [turn("Earlier lines", first - SHEET_LINES)] : []),
      ...rows,
      ...(end < count ? [turn("Later lines", end)] : []));
    const files = data.source.files.filter((file) => file.first < end && file.first >= fileOf(first).first);
    const part = count > SHEET_LINES ? ` (${rows.length} of ${counted(count, "line")})` : "";
    byId("source-name").textContent = files.map((file) => file.name).join(", ") + part;
  };
  onSelect(() => {
    const [line] = selection.lines;
    const onSheet = line === undefined || (first <= line && line < first + SHEET_LINES);
    if (!onSheet || shownFault !== chosenFault) fill(onSheet ? first : line - SHEET_LINES / 2);
    mark();
    // Only the pane scrolls. In one column, moving the window would take the clicked panel away.
    const row = rows[line - first];
    if (row && (row.offsetTop < pane.scrollTop || row.offsetTop + row.offsetHeight > pane.scrollTop + pane.clientHeight)) {
      pane.scrollTop = row.offsetTop - pane.clientHeight / 3;
    }
  });
  onKeys(pane, ({ key }) => {
    const [line = first - 1] = selection.lines;
    const to = { ArrowUp: line - 1, ArrowDown: line + 1, PageUp: line - 20, PageDown: line + 20, Home: 0, End: count }[key];
    return to !== undefined && count > 0 && (() => selectLine(clamp(to, 0, count - 1)));
  });
}
