// Where the time in collectives goes: by mesh dim and collective, and by reshard.

const FIRST_RESHARDS = 6;

/** The `items` that share a key, each with their total `cost`, slowest first. */
function slowestFirst(items, key) {
  return groupBy(items, key).map((group) => ({ items: group, cost: totalCost(group) }))
    .sort((a, b) => b.cost.seconds - a.cost.seconds);
}

function trafficView(plan) {
  const collectives = [
    ...plan.moves.flatMap((move) => move.steps).filter(isCollective),
    ...plan.nodes.flatMap(kernelCollectives),
  ];
  if (collectives.length === 0) {
    return sectionView("traffic", "Traffic", "", el("p.card.empty", "No process sends anything."));
  }
  const total = totalCost(collectives);
  const ascending = ({ meshDims }) => [...meshDims].sort((a, b) => a - b);
  const row = (kind, label, cost) => el(`tr.${kind}`,
    el("th", { scope: "row" }, label),
    [countView(cost.calls), bytesView(cost.bytes), secondsView(cost.seconds)]
      .map((figure) => el("td.number", figure)),
    el("td.share", kind !== "total" && el("span.gauge",
      bar([["communication", cost.seconds]], total.seconds),
      el("span", formatShare(cost.seconds, total.seconds)))));
  const byDims = slowestFirst(collectives, (step) => ascending(step).join()).map((dims) =>
    el("tbody",
      row("dims", ["Over ", meshDimsView(plan.mesh, ascending(dims.items[0]))], dims.cost),
      slowestFirst(dims.items, (step) => step.kind)
        .map(({ items, cost }) => row("collective", nameView(items[0].kind), cost))));
  return sectionView("traffic", "Traffic", "", el("div.card", el("table.traffic",
    tableHead([["Mesh dim and collective", "what"], ["Calls", "number"], ["Sent", "number"],
      ["Time", "number"], ["Share of communication", "share"]]),
    byDims,
    el("tfoot", row("total", "Total", total)))));
}

function stepView(mesh, step) {
  const labels = step.meshDims.map((dim) => mesh.labels[dim]).join(",");
  return el(isCollective(step) ? "span.step.sends" : "span.step",
    nameView(`${step.kind} ${labels}`));
}

/** The node or input in whose row a move is shown. */
function rowOfMove({ reader, value }) {
  return reader ?? value.producer ?? value;
}

function movePurpose({ reader, value }) {
  if (reader) return `for ${reader.op}`;
  return value.gradientOf ? "gradient" : "output";
}

/** Equal for the same reshard at the same spot of sibling layers, and else unique. */
function repeatKey(move) {
  const { section, position, op, operands, results } = rowOfMove(move);
  if (!section.layer || !op) return move;
  const slot = move.reader ? operands.indexOf(move) : results.indexOf(move.value);
  // A name within the layer still tells the spot where one layer has more ops than the others.
  const name = nameWithin(section, move.value);
  const spot = name === move.value.name ? [position, section.forward.length] : name;
  return JSON.stringify([section.layer.prefix, spot, op, slot, moveSignature(move)]);
}

function reshardsView(plan) {
  const repeats = slowestFirst(plan.moves.filter(isCollective), repeatKey);
  const cells = ({ items, cost }) => {
    const [move] = items;
    const { value, tensor } = move;
    const sections = items.map((item) => rowOfMove(item).section);
    return [
      [valueLink(value, { shown: tensor, within: sections[0] }),
        el("small", separated([
          sections[0].layer && nameView(sectionsTitle(sections)), nameView(movePurpose(move)),
        ], " · "))],
      el("span.change", placementView(value.tensor), el("span.arrow", "→"),
        placementView(tensor, { shape: false })),
      move.steps.map((step) => stepView(plan.mesh, step)),
      [bytesView(cost.bytes), items.length > 1 && el("small", counted(items.length, "time"))],
      [secondsView(cost.seconds),
        el("small", `${formatShare(cost.seconds, plan.cost.seconds)} of step`)],
    ];
  };
  const columns = [["Tensor", "what"], ["From and to", "where"], ["Steps", "how"],
    ["Sent", "number"], ["Time", "number"]];
  return sectionView("reshards", "Costliest reshards", "", repeats.length === 0
    ? el("p.card.empty", "No reshard needs a collective.")
    : el("div.card", pagedTable("reshards", columns, repeats, cells, FIRST_RESHARDS)));
}
