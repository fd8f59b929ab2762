// Fills in the heading and the faults, and starts the panels.

/** A deadlock's arrows go from each step to the one that it waits for; a race's go both ways. */
function selectFault(fault, card) {
  const labels = new Map();
  for (const [line, text] of fault.labels) labels.set(line, labels.has(line) ? `${labels.get(line)}; ${text}` : `↑ ${text}`);
  const arrows = fault.steps.map((step, at) => [step, fault.steps[(at + 1) % fault.steps.length]]);
  if (fault.steps.length) reveal(fault.steps);
  select({
    owner: card, labels, lines: new Set(labels.keys()), steps: new Set(fault.steps),
    arrows: arrows.filter(([from, to]) => from !== to),
  });
}

function faultCard(fault) {
  const card = element("div", fault.error ? "fault error" : "fault",
    element("b", "", fault.code), fault.message, ...(fault.help ? [element("span", "aside", fault.help)] : []));
  card.onclick = () => selectFault(fault, card);
  onSelect(() => card.classList.toggle("chosen", selection.owner === card));
  return card;
}

function showDetail() {
  const hints = [
    "Click an output chunk for its route, or a step, a source line or a cell of the traffic for its steps.",
    "In the timeline, the wheel zooms time, Shift and the wheel zoom the rows, and dragging pans.",
  ];
  byId("detail-title").textContent = selection.title ?? "Details";
  byId("detail").replaceChildren(...(selection.detail ?? hints.map((hint) => element("p", "aside", hint))));
}

function start() {
  document.title = `${data.name} · msccl view`;
  document.body.classList.toggle("rejected", data.rejected);
  byId("name").textContent = data.name;
  byId("notes").textContent = data.notes.join(" ");
  byId("facts").append(...data.facts.map(([label, value]) =>
    element("div", "", element("dt", "", label), element("dd", "", value))));
  data.faults.forEach((fault) => byId("faults").append(faultCard(fault)));

  byId("timeline-panel").hidden = !steps.length;
  byId("outputs-panel").hidden = byId("route-controls").hidden = !data.routes;
  if (steps.length) startTimeline();
  if (!data.rejected) startTraffic();
  if (data.routes) startOutputs();
  startSource();
  onSelect(showDetail);
  document.onkeydown = (event) => { if (event.key === "Escape") select({}); };
  select({});
  document.querySelector(".fault.error")?.click();
}

start();
