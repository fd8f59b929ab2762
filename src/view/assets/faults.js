// The faults. The chosen one stays marked in the source and the timeline, whatever else is selected.

/** `labels` maps the lines at fault to remarks, and `arrows` are pairs of steps. */
let chosenFault = { title: "", detail: [], labels: new Map(), arrows: [] };

/** A deadlock's arrows go from each step to the one that it waits for; a race's go both ways. */
function chooseFault(fault, card) {
  const labels = new Map();
  for (const [line, text] of fault.labels) labels.set(line, labels.has(line) ? `${labels.get(line)}; ${text}` : `↑ ${text}`);
  for (const line of fault.steps.flatMap((index) => linesOf(steps[index]))) labels.set(line, labels.get(line) ?? "");
  const arrows = fault.steps.map((step, at) => [step, fault.steps[(at + 1) % fault.steps.length]]);
  // These links leave the list in its place, so that one can go down it.
  const show = (lines, chosen) => () => select({ title, detail, lines: new Set(lines), steps: new Set(chosen), step: chosen[0] });
  const stepCells = (index) => {
    const lines = linesOf(steps[index]);
    const links = lines.map((line) => lineLink(line, shortLineName(line), show([line], [index])));
    return [stepName(steps[index]), joined(links), clipped(steps[index].text)];
  };
  const isCycle = fault.code === "msccl::deadlock" && fault.steps.length > 1;
  const detail = [fault.steps.length
    ? longTable([], fault.steps, stepCells)
    : longTable([], fault.labels, ([line, text]) => [lineLink(line, shortLineName(line), show([line], [])), text])];
  const title = isCycle ? "The cycle: each step waits for the next" : `Where ${fault.code} is`;
  chosenFault = { card, title, detail, labels, arrows: arrows.filter(([from, to]) => from !== to) };
  if (fault.steps.length) closeIn(fault.steps);
  select({ title, detail, lines: new Set(labels.keys()), steps: new Set(fault.steps) });
}

function faultCard(fault) {
  const card = button(fault.error ? "fault error" : "fault", element("b", "", fault.code), () => chooseFault(fault, card));
  card.append(fault.message, ...(fault.help ? [element("span", "aside", fault.help)] : []));
  onSelect(() => card.classList.toggle("chosen", chosenFault.card === card));
  return card;
}
