// The output chunks, and the route of the one that is chosen.
//
// A hop is [step, transfer, line, sources]. A source is a hop's index or an input's [rank, chunk].

const MOST_ROWS = 400;
const isHop = (source) => typeof source === "number";

/** The indices of the hops that lead to `origin`, in order, and the inputs that they start from. */
function walkBack(table, origin) {
  const [reached, inputs] = [new Set([origin]), new Set()];
  for (const source of reached) {
    if (isHop(source)) table.hops[source][3].forEach((earlier) => reached.add(earlier));
    else inputs.add(`input[${source[0]}][${source[1]}]`);
  }
  const byNumbers = new Intl.Collator("en", { numeric: true }).compare;
  return { hops: [...reached].filter(isHop).sort((a, b) => a - b), inputs: [...inputs].sort(byNumbers) };
}

function routeLines([rank, chunk, origin]) {
  const written = data.written_routes?.outputs.find((it) => it[0] === rank && it[1] === chunk * data.grain);
  const [table, from] = written ? [data.written_routes, written[2]] : [data.routes, origin];
  return new Set(walkBack(table, from).hops.map((hop) => table.hops[hop][2]).filter((line) => line !== null));
}

function chooseOutput(output) {
  const [rank, chunk, origin] = output;
  const { hops: indices, inputs } = walkBack(data.routes, origin);
  const [hops, lines] = [indices.map((index) => data.routes.hops[index]), routeLines(output)];
  const arrowsTo = ([step, , , sources]) => sources.filter(isHop).map((from) => [data.routes.hops[from][0], step]);
  const places = abridged([...lines].sort((a, b) => a - b).map(lineName), 6).join(", ");
  [byId("route-rank").value, byId("route-chunk").value] = [rank, chunk];
  return {
    title: `Route of output[${rank}][${chunk}]`,
    detail: [
      element("p", "", "From ", ...abridged(inputs, 8).flatMap((it, at) => [at ? ", " : "", element("span", "whole", it)])),
      element("p", "aside", hops.length ? `Through ${places}` : "It is in place from the start."),
      stepTable(hops),
    ],
    steps: new Set(hops.map(([step]) => step)),
    arrows: hops.flatMap(arrowsTo),
    lines,
  };
}

/** Each row is a step, and optionally the one of its transfers to show. */
function stepTable(rows) {
  const row = ([index, transfer]) => {
    const step = steps[index];
    const made = element("tr", "",
      element("td", "", swatch(step.kind), `r${step.rank}.b${step.block}:${step.position}`),
      element("td", "", transfer === undefined ? step.text : step.text.split("\n")[transfer]));
    made.onclick = () => selectStep(index);
    return made;
  };
  const rest = rows.length > MOST_ROWS ? [element("p", "aside", `… ${rows.length - MOST_ROWS} more`)] : [];
  return element("div", "", element("table", "", ...rows.slice(0, MOST_ROWS).map(row)), ...rest);
}

function startOutputs() {
  const depths = [];
  const depth = (source) => (isHop(source) ? depths[source] : 0);
  for (const [, , , sources] of data.routes.hops) depths.push(1 + greatest(sources, depth));
  const [cells, length] = [data.routes.outputs, (output) => depth(output[2])];
  byId("outputs-scale").textContent = `click a chunk; darkest ${greatest(cells, length)} steps from its inputs`;
  const selectOutput = startGrid(byId("outputs"), {
    cells, columns: greatest(cells, ([, chunk]) => chunk + 1), rowTitle: "rank", columnTitle: "chunk", ink: "receive",
    weight: (output) => length(output) || 0.01,
    describe: (output) => `output[${output[0]}][${output[1]}]: ${length(output)} steps from its inputs`,
    choose: chooseOutput,
  });
  const show = () => selectOutput(...["route-rank", "route-chunk"].map((id) => byId(id).valueAsNumber));
  byId("route-show").onclick = byId("route-rank").onchange = byId("route-chunk").onchange = show;
}
