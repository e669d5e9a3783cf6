// Draws a tensor's placement on the mesh. The first half of the mesh dims run down the picture
// and the others across it, outermost first. Processes that hold the same block share a shade.

const GLYPH = { width: 56, height: 28, rows: 8, columns: 16 };
const GRID = { rows: 8, columns: 16 };

function meshAxes(mesh) {
  const dims = range(mesh.shape.length);
  const half = Math.floor(dims.length / 2);
  return { rows: dims.slice(0, half), columns: dims.slice(half) };
}

/** Halves the largest of `counts` until their product is within `most`, or all are at `least`. */
function fitCounts(counts, most, least) {
  const fitted = [...counts];
  while (product(fitted) > most && Math.max(...fitted) > least) {
    const largest = fitted.lastIndexOf(Math.max(...fitted));
    fitted[largest] = Math.max(least, Math.ceil(fitted[largest] / 2));
  }
  return fitted;
}

/** Every way to pick one from each list, in row-major order. */
function combinations(lists) {
  return lists.reduce((ways, list) => ways.flatMap((way) => list.map((x) => [...way, x])), [[]]);
}

function placementKind(tensor) {
  return tensor.partials.length > 0 ? "partial" : tensor.blockCount > 1 ? "cut" : "copied";
}

/** From 0 for the first block to 1 for the last. */
function shade(tensor, place) {
  return tensor.blockCount > 1 ? tensor.blockNumber(place) / (tensor.blockCount - 1) : 0.7;
}

/** The bands along one side of a glyph. Neighbours that hold the same block share one. */
function glyphBands(tensor, dims, most, length) {
  const sizes = dims.map((dim) => tensor.mesh.shape[dim]);
  const lastCut = dims.findLastIndex((dim) => tensor.cuts.flat().includes(dim));
  const counts = fitCounts(sizes.map((size, i) => (i <= lastCut ? size : 1)), most, 1);
  const spread = (count, i) =>
    range(count).map((at) => Math.round((at * (sizes[i] - 1)) / Math.max(1, count - 1)));
  const pitch = (length + 1) / product(counts);
  return combinations(counts.map(spread))
    .map((place, i) => ({ place, start: i * pitch, length: pitch - 1 }));
}

/** The mesh in miniature. */
function glyph(tensor) {
  tensor.glyph ??= drawGlyph(tensor);
  return tensor.glyph.cloneNode(true);
}

function drawGlyph(tensor) {
  const axes = meshAxes(tensor.mesh);
  const rows = glyphBands(tensor, axes.rows, GLYPH.rows, GLYPH.height);
  const columns = glyphBands(tensor, axes.columns, GLYPH.columns, GLYPH.width);
  const cells = combinations([rows, columns]).map(([row, column]) => svg("rect", {
    x: column.start, y: row.start, width: column.length, height: row.length, rx: 1,
    "fill-opacity": 0.4 + 0.6 * shade(tensor, [...row.place, ...column.place]),
  }));
  const viewBox = `0 0 ${GLYPH.width} ${GLYPH.height}`;
  return svg(`svg.glyph.${placementKind(tensor)}`, { viewBox, "aria-hidden": true }, cells);
}

/** A glyph beside the placement in the command line's notation, with or without the shape. */
function placementView(tensor, { shape = true } = {}) {
  const whole = placementKind(tensor) === "copied";
  return el("span.placement", glyph(tensor), el("span.notation",
    el("span", separated([
      whole ? el("span.muted", "copied") : tensor.shape.length > 0 && nameView(tensor.cutsText),
      tensor.partials.length > 0 && el("span.pending", nameView(tensor.partialsText)),
    ], " ")),
    shape && el("small", `${tensor.shapeText} ${tensor.dtype}`)));
}

function meshDimsView(mesh, meshDims) {
  return separated(meshDims.map((dim) => el("span.dim", nameView(mesh.labels[dim]))), " ");
}

/** The places along one side of a grid, with null where some are left out. `chosen` is kept. */
function gridPlaces(mesh, dims, most, chosen) {
  const counts = fitCounts(dims.map((dim) => mesh.shape[dim]), most, 2);
  const shown = dims.map((dim, i) =>
    distinct([...range(counts[i] - 1), chosen[dim], mesh.shape[dim] - 1]).sort((a, b) => a - b));
  return combinations(shown).flatMap((place, i, places) =>
    (i > 0 && place.some((at, j) => at > places[i - 1][j] + 1) ? [null, place] : [place]));
}

/** The mesh in full: a cell for each process, which calls `choose`. None need be `chosen`. */
function meshGrid(tensor, chosen, choose) {
  const { mesh } = tensor;
  const axes = meshAxes(mesh);
  const kept = chosen ?? mesh.shape.map(() => 0);
  const rows = gridPlaces(mesh, axes.rows, GRID.rows, kept);
  const columns = gridPlaces(mesh, axes.columns, GRID.columns, kept);
  const cell = (place) => {
    const [block, process] = [tensor.blockNumber(place), mesh.processAt(place)];
    const empty = tensor.localBytes(place) === 0;
    const kind = empty ? "vacant" : placementKind(tensor);
    const alike = chosen && block === tensor.blockNumber(chosen) ? ".alike" : "";
    return el(`td.${kind}${alike}`, {
      style: `--shade: ${shade(tensor, place)}`,
      title: `Process ${process}: ${empty ? "nothing" : blockText(tensor, place)}`,
      "aria-current": chosen !== undefined && process === mesh.processAt(chosen),
      click: () => choose(place),
    }, el("b", empty ? "–" : `B${block}`), el("small", process));
  };
  const heading = (place, scope) => el("th", { scope }, place ? place.join(",") : "…");
  const caption = (dims, arrow) => dims.length > 0 && [meshDimsView(mesh, dims), ` ${arrow} `];
  return [
    el("p.axes", caption(axes.rows, "↓"), caption(axes.columns, "→")),
    el("div.scroll", el("table.grid",
      el("tr", el("th"), columns.map((column) => heading(column, "col"))),
      rows.map((row) => el("tr", heading(row, "row"),
        columns.map((column) => (row && column ? cell([...row, ...column]) : el("td"))))))),
  ];
}

/** As in "[0:4, 512:1024]". */
function blockText(tensor, place) {
  return `[${tensor.block(place).map(({ start, end }) => `${start}:${end}`).join(", ")}]`;
}

/** Explains glyphs, by examples on a mesh of this plan's shape. */
function legendView(mesh) {
  const axes = meshAxes(mesh);
  const example = (attr) => mesh.tensor({ shape: ["1"], dtype: "bool", dist_attr: attr });
  const entry = (attr, ...text) => el("li", glyph(example(attr)), el("span", text));
  const cuttable = range(mesh.shape.length).filter((dim) => mesh.shape[dim] > 1);
  const direction = (dims, word) => dims.length > 0 && [meshDimsView(mesh, dims), ` ${word}`];
  return el("div.legend",
    el("p", "Each picture is the mesh: ",
      separated([direction(axes.rows, "down"), direction(axes.columns, "across")], ", "),
      ". Brackets name the mesh dims that cut each tensor dim. Select a tensor for its blocks."),
    el("ul",
      cuttable.map((dim) => entry({ dims_mapping: [dim] }, "cut over ", meshDimsView(mesh, [dim]))),
      entry({}, "copied everywhere"),
      entry({ partial: [{}] }, "partial: yet to be reduced")));
}
