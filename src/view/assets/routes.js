// The output chunks, and the route of the one that is chosen.
//
// A hop is [step, transfer, origin, sources]. A source is a hop's index or an input's [rank, chunk].

const isHop = (source) => typeof source === "number";

/** The hops that lead to `last`, in order, and the inputs that they start from. */
function walkBack(routes, last) {
  const [reached, inputs] = [new Set([last]), new Set()];
  for (const source of reached) {
    if (isHop(source)) routes.hops[source][3].forEach((earlier) => reached.add(earlier));
    else inputs.add(`input[${source[0]}][${source[1]}]`);
  }
  const byNumbers = new Intl.Collator("en", { numeric: true }).compare;
  const hops = [...reached].filter(isHop).sort((a, b) => a - b).map((index) => routes.hops[index]);
  return { hops, inputs: [...inputs].sort(byNumbers) };
}

function routeLines([rank, chunk, last]) {
  const written = data.written_routes?.outputs.find((it) => it[0] === rank && it[1] === chunk * data.grain);
  const { hops } = written ? walkBack(data.written_routes, written[2]) : walkBack(data.routes, last);
  const statements = hops.map(([, , origin]) => origins[origin]);
  // What the last hop sends on is no part of this route.
  const kept = statements.at(-1)?.filter(([, role]) => role !== "sends");
  return sortedLines((kept?.length ? [...statements.slice(0, -1), kept] : statements).flat());
}

function chooseOutput(rank, chunk, output) {
  [byId("route-rank").value, byId("route-chunk").value] = [rank, chunk];
  if (!output) return { title: "No route", detail: [element("p", "", `Nothing is written to output[${rank}][${chunk}].`)] };
  const [{ hops, inputs }, lines] = [walkBack(data.routes, output[2]), routeLines(output)];
  const arrowsTo = ([step, , , sources]) => sources.filter(isHop).map((from) => [data.routes.hops[from][0], step]);
  return {
    title: `Route of output[${rank}][${chunk}]`,
    detail: [
      element("p", "", "From ", expandable(inputs.map((it) => element("span", "whole", it)), 8, ", ")),
      hops.length
        ? element("p", "aside", "Through ", expandable(lines.map((line) => lineLink(line)), 6, ", "))
        : element("p", "aside", "It is in place from the start."),
      stepTable(hops.map(([index, transfer]) => ({ index, transfers: [transfer] }))),
    ],
    steps: new Set(hops.map(([step]) => step)),
    arrows: hops.flatMap(arrowsTo),
    lines: new Set(lines),
  };
}

function startOutputs() {
  const depths = [];
  const depth = (source) => (isHop(source) ? depths[source] : 0);
  for (const [, , , sources] of data.routes.hops) depths.push(1 + greatest(sources, depth));
  const [cells, weight] = [data.routes.outputs, (output) => depth(output[2])];
  const columns = Math.max(1, greatest(cells, ([, chunk]) => chunk + 1));
  const selectPlace = startGrid(byId("outputs"), {
    cells, columns, rowTitle: "rank", columnTitle: "chunk", ink: "receive", weight, format: String, choose: chooseOutput,
    describe: (rank, chunk, output) =>
      `output[${rank}][${chunk}]: ${output ? `${counted(weight(output), "step")} from its inputs` : "not written"}`,
  });
  byId("route-form").onsubmit = (event) => {
    event.preventDefault();
    const fields = [["rank", data.ranks], ["chunk", columns]].map(([name, count]) =>
      ({ name, count, value: byId(`route-${name}`).valueAsNumber }));
    const wrong = fields.filter(({ value, count }) => !(Number.isInteger(value) && value >= 0 && value < count));
    const complaint = ({ name, count, value }) =>
      element("p", "", `There is no ${Number.isNaN(value) ? `such ${name}` : `${name} ${value}`}: they go from 0 to ${count - 1}.`);
    if (wrong.length) select({ title: "No route", detail: wrong.map(complaint) });
    else selectPlace(fields.map((field) => field.value));
  };
}
