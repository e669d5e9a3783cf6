// Where the time in collectives goes: by mesh dim and collective, and by reshard.

const FIRST_RESHARDS = 6;

/** The `items` that share a key, each with their total `cost`, slowest first. */
function slowestFirst(items, key) {
  return groupBy(items, key).map((group) => ({ items: group, cost: totalCost(group) }))
    .sort((a, b) => b.cost.seconds - a.cost.seconds);
}

function trafficView(plan) {
  if (plan.traffic.length === 0) {
    return sectionView("traffic", "Traffic", "", el("p.card.empty", "No process sends anything."));
  }
  const total = { ...plan.cost, seconds: plan.cost.communication };
  const row = (kind, label, cost) => el(`tr.${kind}`,
    el("th", { scope: "row" }, label),
    [countView(cost.calls), bytesView(cost.bytes), secondsView(cost.seconds)]
      .map((figure) => el("td.number", figure)),
    el("td.share", kind !== "total" && el("span.gauge",
      bar([["communication", cost.seconds]], total.seconds),
      el("span", formatShare(cost.seconds, total.seconds)))));
  const byDims = slowestFirst(plan.traffic, (entry) => entry.meshDims.join()).map((dims) =>
    el("tbody",
      row("dims", ["Over ", meshDimsView(plan.mesh, dims.items[0].meshDims)], dims.cost),
      dims.items.map(({ kind, cost }) => row("collective", nameView(kind), cost))));
  return sectionView("traffic", "Traffic", "", el("div.card", el("table.traffic",
    tableHead([["Mesh dim and collective", "what"], ["Calls", "number"], ["Sent", "number"],
      ["Time", "number"], ["Share of communication", "share"]]),
    byDims,
    el("tfoot", row("total", "Total", total)))));
}

function stepText({ kind, mesh, meshDims }) {
  return `${kind} ${meshDims.map((dim) => mesh.labels[dim])}`;
}

function stepView(step) {
  return el(isCollective(step) ? "span.step.sends" : "span.step", nameView(stepText(step)));
}

/** The node or input in whose row a move is shown. */
function rowOfMove({ reader, value }) {
  return reader ?? value.producer ?? value;
}

function movePurpose({ reader, value, isSent }) {
  if (reader) return `for ${reader.op}`;
  if (isSent) return "to send";
  return value.gradientOf ? "gradient" : "output";
}

/** When a move runs, unless that is in each microbatch and between two kernels. */
function moveTiming({ once, overlapped }) {
  return [once && "once a step", overlapped && "overlapped"].filter(Boolean).join(", ");
}

/** Equal for the same reshard at the same spot in groups of one family, and else unique. */
function repeatKey(move) {
  const { section, op, operands, results, index, backwardOf, role } = rowOfMove(move);
  if (!isLayer(section) || !op) return move;
  const slot = move.reader ? operands.indexOf(move) : results.indexOf(move.value);
  // A name within the layer still tells the spot where one layer has more ops than the others.
  const name = nameWithin(section, move.value);
  const spot = name !== move.value.name
    ? name : [(backwardOf ?? index) - section.first, section.forward.length];
  return JSON.stringify([section.group.family, spot, op, role, slot, moveTiming(move),
    move.value.tensor.id, move.tensor.id]);
}

/** The groups that hold these moves, or "layers.*" if they are a whole family. */
function layersView(moves) {
  const sections = distinct(moves.map((move) => rowOfMove(move).section));
  const [{ group, among }] = sections.sort((a, b) => a.first - b.first);
  return sections.length > 1 && moves.length === among
    ? nameView(`${group.family}*`)
    : separated(firstFew(sections, (section) => nameView(section.group.title), 3), ", ");
}

function reshardsView(plan) {
  // The first section of a group stands for each of them.
  const moves = plan.moves.flatMap((move) => {
    const { section } = rowOfMove(move);
    return section === section.group.sections[0] ? section.group.sections.map(() => move) : [];
  });
  const repeats = groupBy(moves, repeatKey).map((items) => {
    const runs = items[0].once ? 1 : plan.microbatches;
    const { seconds, bytes } = totalCost(items);
    return { items, times: runs * items.length, seconds: runs * seconds, bytes: runs * bytes };
  }).sort((a, b) => b.seconds - a.seconds);
  const cells = ({ items, times, seconds, bytes }) => {
    const [move] = items;
    const { value, tensor } = move;
    const { section } = rowOfMove(move);
    return [
      [valueLink(value, { shown: tensor, within: section }),
        el("small", isLayer(section) && [layersView(items), " · "], nameView(movePurpose(move)))],
      el("span.change", placementView(value.tensor), el("span.arrow", "→"),
        placementView(tensor, { shape: false })),
      [move.steps.map(stepView),
        moveTiming(move) && el("small", moveTiming(move))],
      [bytesView(bytes), times > 1 && el("small", counted(times, "time"))],
      [secondsView(seconds), el("small", `${formatShare(seconds, plan.cost.seconds)} of step`)],
    ];
  };
  const columns = [["Tensor", "what"], ["From and to", "where"], ["Steps", "how"],
    ["Sent", "number"], ["Time", "number"]];
  return sectionView("reshards", "Costliest reshards", "", repeats.length === 0
    ? el("p.card.empty", "No reshard needs a collective.")
    : el("div.card", pagedTable("reshards", columns, repeats, cells, FIRST_RESHARDS)));
}
