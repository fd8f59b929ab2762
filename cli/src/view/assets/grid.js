// A grid of shaded cells with a row for each rank, and the traffic matrix that is one.

/** Each of `cells` starts with its row and column. `weight` gives a cell's shade, above 0. */
function startGrid(canvas, { cells, columns, rowTitle, columnTitle, ink, weight, describe, choose }) {
  const [LEFT, TOP, MARGIN] = [44, 34, 10];
  const heaviest = greatest(cells, weight);
  const places = new Map(cells.map((cell) => [cell[0] * columns + cell[1], cell]));
  const cellSize = () =>
    [(canvas.clientWidth - LEFT - MARGIN) / columns, (canvas.clientHeight - TOP - MARGIN) / data.ranks];

  paintWith(canvas, (pen, width, height) => {
    const [across, down] = cellSize();
    const gap = Math.min(across, down) > 6 ? 1.5 : 0;
    const box = ([row, column]) =>
      [LEFT + column * across, TOP + row * down, Math.max(across - gap, 0.5), Math.max(down - gap, 0.5)];
    pen.fillStyle = colour(ink);
    for (const cell of cells) {
      pen.globalAlpha = 0.12 + 0.78 * weight(cell) / heaviest;
      pen.fillRect(...box(cell));
    }
    pen.globalAlpha = 1;
    pen.strokeStyle = colour("line");
    pen.strokeRect(LEFT - 1.5, TOP - 1.5, columns * across + 3 - gap, data.ranks * down + 3 - gap);
    for (let row = 0; row < data.ranks; row += labelStride(down, 14)) {
      writeText(pen, row, LEFT - 6, TOP + (row + 0.5) * down, "right");
    }
    for (let column = 0; column < columns; column += labelStride(across, 30)) {
      writeText(pen, column, LEFT + (column + 0.5) * across, TOP - 9, "center");
    }
    writeText(pen, columnTitle, (LEFT + width) / 2, 11, "center");
    if (selection.owner === canvas) {
      pen.strokeStyle = colour("text");
      pen.lineWidth = 2;
      pen.strokeRect(...box(selection.cell));
    }
    pen.rotate(-Math.PI / 2);
    writeText(pen, rowTitle, -(TOP + height) / 2, 11, "center");
  });

  const cellAt = (event) => {
    const [across, down] = cellSize();
    const [row, column] = [(event.offsetY - TOP) / down, (event.offsetX - LEFT) / across].map(Math.floor);
    return column >= 0 && column < columns ? places.get(row * columns + column) : undefined;
  };
  const selectCell = (cell) => select(cell ? { ...choose(cell), owner: canvas, cell } : {});
  canvas.onpointermove = (event) => showTooltip(event, cellAt(event) && describe(cellAt(event)));
  canvas.onclick = (event) => selectCell(cellAt(event));
  return (row, column) => selectCell(column < columns ? places.get(row * columns + column) : undefined);
}

function startTraffic() {
  const total = data.traffic.reduce((sum, [, , bytes]) => sum + bytes, 0);
  const describe = ([from, to, bytes]) => `${formatBytes(bytes)} from rank ${from} to rank ${to}`;
  const choose = (cell) => {
    const between = ([from, to]) => steps[from].rank === cell[0] && steps[to].rank === cell[1];
    const arrows = data.chart.edges.filter(between).map((edge) => edge.slice(0, 2));
    const involved = [...new Set(arrows.flat())];
    return {
      title: describe(cell),
      detail: [element("p", "aside", "The messages and waits between the two:"), stepTable(involved.map((it) => [it]))],
      steps: new Set(involved),
      lines: new Set(involved.map((step) => steps[step].line).filter((line) => line !== null)),
      arrows,
    };
  };
  const weight = ([, , bytes]) => bytes;
  const cells = data.traffic.filter(weight);
  byId("traffic-scale").textContent = `${formatBytes(total)} in all; darkest ${formatBytes(greatest(cells, weight))}`;
  startGrid(byId("traffic"), {
    cells, columns: data.ranks, rowTitle: "from rank", columnTitle: "to rank", ink: "send", weight, describe, choose,
  });
}
