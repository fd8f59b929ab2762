// Fills in the heading, and starts the panels.

function start() {
  document.title = `${data.name} · msccl view`;
  document.body.classList.toggle("rejected", data.rejected);
  document.body.classList.toggle("stepless", data.rejected && !steps.length);
  byId("name").textContent = data.name;
  byId("notes").textContent = data.notes.join(" ");
  byId("facts").append(...data.facts.map(([label, value]) =>
    element("div", "", element("dt", "", label), element("dd", "", value))));
  data.faults.forEach((fault) => byId("faults").append(faultCard(fault)));

  byId("timeline-panel").hidden = !steps.length;
  byId("detail-panel").hidden = data.rejected && !steps.length;
  byId("outputs-panel").hidden = byId("route-form").hidden = !data.routes;
  if (steps.length) startTimeline();
  if (!data.rejected) startTraffic();
  if (data.routes) startOutputs();
  startSource();
  startDetail();
  onKeys(document, ({ key }) => key === "Escape" && (() => select({})));
  select({});
  document.querySelector(".fault.error")?.click();
}

start();
