// The page's data, with names for the items of its compact rows.

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const lanes = data.chart.lanes;

/** The statements that transfers stem from, as lists of `[line, role]`. */
const origins = data.origins;

/** `origins` has an index for each transfer. A step that only waits has one for itself. */
const steps = data.chart.steps.map(([lane, position, kind, own, text]) =>
  ({ lane, position, kind, origins: own, text, rank: lanes[lane][0], block: lanes[lane][1], needs: [], releases: [] }));

/** What one step hands to another: a message, or only the news that it has ended. */
for (const [from, to, bytes, delay] of data.chart.edges) {
  const edge = { from, to, bytes, delay };
  steps[from].releases.push(edge);
  steps[to].needs.push(edge);
}

const fileOf = (line) => data.source.files.findLast((file) => file.first <= line);
const lineNumber = (line) => line - fileOf(line).first + 1;
const lineName = (line) => `${fileOf(line).name}:${lineNumber(line)}`;
const stepName = (step) => `rank ${step.rank} block ${step.block} step ${step.position}`;

const sortedLines = (statements) => [...new Set(statements.map(([line]) => line))].sort((a, b) => a - b);

/** The lines of a step, or of some of its transfers. */
function linesOf(step, transfers) {
  const own = new Set(transfers ? transfers.map((transfer) => step.origins[transfer]) : step.origins);
  return sortedLines([...own].flatMap((origin) => origins[origin]));
}

/** The predicted microseconds of each line that is on the critical path. */
const lineTimes = new Map(data.times?.lines ?? []);
