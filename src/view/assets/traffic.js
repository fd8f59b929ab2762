// The bytes from each rank to each other. A cell is [from, to, bytes, path].

function describeTraffic(from, to, cell) {
  const pair = `from rank ${from} to rank ${to}`;
  return cell ? `${formatBytes(cell[2])} ${pair}, ${data.paths[cell[3]].name}` : `No bytes ${pair}`;
}

/** The transfers that move the cell's bytes: both ends of each message, and each access to a peer's buffer. */
function chooseTraffic(from, to, cell) {
  const [rows, arrows] = [[], []];
  for (const [sender, sent, receiver, received, protocol, slot] of data.chart.messages) {
    if (steps[sender].rank !== from || steps[receiver].rank !== to) continue;
    rows.push({ index: sender, transfers: [sent], remark: `${protocol}, to slot ${slot}` }, { index: receiver, transfers: [received] });
    arrows.push([sender, receiver]);
  }
  for (const [source, destination, index, transfer] of data.chart.accesses) {
    if (source === from && destination === to) rows.push({ index, transfers: [transfer] });
  }
  return {
    title: describeTraffic(from, to, cell),
    detail: [stepTable(rows)],
    steps: new Set(rows.map((row) => row.index)),
    lines: new Set(rows.flatMap((row) => linesOf(steps[row.index], row.transfers))),
    arrows,
  };
}

function startTraffic() {
  const weight = ([, , bytes]) => bytes;
  const cells = data.traffic.filter(weight);
  const total = (chosen) => formatBytes(chosen.reduce((sum, cell) => sum + weight(cell), 0));
  const crossing = total(cells.filter((cell) => data.paths[cell[3]].is_network));
  byId("traffic-total").textContent = nodeStarts.length
    ? `${crossing} of ${total(cells)} cross the network between ${new Set(data.nodes).size} nodes`
    : `${total(cells)} in all`;
  startGrid(byId("traffic"), {
    cells, columns: data.ranks, columnsAreRanks: true, rowTitle: "from rank", columnTitle: "to rank", ink: "send",
    weight, format: formatBytes, describe: describeTraffic, choose: chooseTraffic,
  });
}
