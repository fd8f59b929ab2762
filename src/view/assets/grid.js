// A grid of shaded cells with a row for each rank, and lines between the nodes.

const [GRID_LEFT, GRID_TOP, GRID_MARGIN] = [44, 34, 10];

/** The ranks that start a node, but for the first. */
const nodeStarts = [...data.nodes.keys()].filter((rank) => rank > 0 && data.nodes[rank] !== data.nodes[rank - 1]);

const shade = (fraction) => 0.15 + 0.85 * fraction;

/** A legend made of the cells' own ink and shades, so that it is true in any colour scheme. */
function showScale(legend, ink, [least, most], format) {
  const sample = (value) => {
    const made = swatch(ink);
    made.style.opacity = shade(value / (most || 1));
    return element("span", "whole", made, format(value));
  };
  legend.append(...(least <= most ? [...new Set([least, most])].map(sample) : []));
}

/**
 * Each of `cells` starts with its row and column, and `weight` gives its shade. `describe` and
 * `choose` get a row, a column and the cell there, if any. Gives a function that selects a place.
 */
function startGrid(canvas, { cells, columns, columnsAreRanks, rowTitle, columnTitle, ink, weight, format, describe, choose }) {
  const heaviest = greatest(cells, weight);
  const places = new Map(cells.map((cell) => [cell[0] * columns + cell[1], cell]));
  const cellSize = () =>
    [(canvas.clientWidth - GRID_LEFT - GRID_MARGIN) / columns, (canvas.clientHeight - GRID_TOP - GRID_MARGIN) / data.ranks];
  // A cell takes whole pixels, since blending would give it a shade that the legend lacks.
  const snap = (length) => Math.round(length * devicePixelRatio) / devicePixelRatio;
  const box = ([row, column], [across, down]) => {
    const gap = Math.min(across, down) > 6 ? 1 : 0;
    const [left, top] = [snap(GRID_LEFT + column * across), snap(GRID_TOP + row * down)];
    const [right, bottom] = [snap(GRID_LEFT + (column + 1) * across), snap(GRID_TOP + (row + 1) * down)];
    return [left, top, Math.max(right - left - gap, 1), Math.max(bottom - top - gap, 1)];
  };

  const paintCells = (pen, width, height) => {
    const size = cellSize();
    const [[across, down], right, bottom] = [size, width - GRID_MARGIN, height - GRID_MARGIN];
    pen.fillStyle = colour(ink);
    for (const cell of cells) {
      pen.globalAlpha = shade(weight(cell) / (heaviest || 1));
      const area = box(cell, size);
      pen.clearRect(...area);
      pen.fillRect(...area);
    }
    pen.globalAlpha = 1;
    pen.strokeStyle = colour("line");
    pen.strokeRect(GRID_LEFT - 0.5, GRID_TOP - 0.5, right - GRID_LEFT + 1, bottom - GRID_TOP + 1);
    pen.strokeStyle = colour("text");
    pen.lineWidth = nodeStarts.length < 16 ? 1 : 0.3;
    for (const rank of nodeStarts) {
      const [x, y] = [GRID_LEFT + rank * across, GRID_TOP + rank * down].map((it) => Math.round(it) - 0.5);
      strokeLine(pen, GRID_LEFT, y, right, y);
      if (columnsAreRanks) strokeLine(pen, x, GRID_TOP, x, bottom);
    }
    for (let row = 0; row < data.ranks; row += labelStride(down, 14)) {
      writeText(pen, row, GRID_LEFT - 6, GRID_TOP + (row + 0.5) * down, "right");
    }
    for (let column = 0; column < columns; column += labelStride(across, 30)) {
      writeText(pen, column, GRID_LEFT + (column + 0.5) * across, GRID_TOP - 9, "center");
    }
    writeText(pen, columnTitle, (GRID_LEFT + width) / 2, 11, "center");
    pen.save();
    pen.rotate(-Math.PI / 2);
    writeText(pen, rowTitle, -(GRID_TOP + height) / 2, 11, "center");
    pen.restore();
  };

  // The cells can be a million, and a selection changes none of them.
  let kept = {};
  paintWith(canvas, (pen, width, height) => {
    const look = [canvas.width, canvas.height, colour("text")].join();
    if (kept.look === look) {
      pen.putImageData(kept.picture, 0, 0);
    } else {
      paintCells(pen, width, height);
      kept = { look, picture: pen.getImageData(0, 0, canvas.width, canvas.height) };
    }
    if (selection.owner !== canvas) return;
    pen.strokeStyle = colour("alarm");
    pen.lineWidth = 2;
    pen.strokeRect(...box(selection.place, cellSize()));
  });

  const withCell = (act, [row, column]) => act(row, column, places.get(row * columns + column));
  const selectPlace = (place) => select({ ...withCell(choose, place), owner: canvas, place });
  const placeAt = (event) => {
    const [across, down] = cellSize();
    const [row, column] = [(event.offsetY - GRID_TOP) / down, (event.offsetX - GRID_LEFT) / across].map(Math.floor);
    return row >= 0 && row < data.ranks && column >= 0 && column < columns ? [row, column] : undefined;
  };
  canvas.onpointermove = (event) => showTooltip(event, placeAt(event) && withCell(describe, placeAt(event)));
  canvas.onclick = (event) => (placeAt(event) ? selectPlace(placeAt(event)) : select({}));
  onKeys(canvas, ({ key }) => ARROWS[key] && (() => {
    const [[down, across], [row, column]] = selection.owner === canvas ? [ARROWS[key], selection.place] : [[0, 0], cells[0] ?? [0, 0]];
    selectPlace([clamp(row + down, 0, data.ranks - 1), clamp(column + across, 0, columns - 1)]);
  }));
  showScale(byId(`${canvas.id}-scale`), ink, [least(cells, weight), heaviest], format);
  return selectPlace;
}
