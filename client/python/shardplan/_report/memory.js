// Memory by kind: at the peak, as a bar, and over the step.

// From the bottom of a chart up, so that what stays is below what comes and goes.
const MEMORY_KINDS = [
  ["weights_bytes", "weights", "Weights"],
  ["optimizer_state_bytes", "state", "Optimizer state"],
  ["gradients_bytes", "gradients", "Gradients"],
  ["copies_bytes", "copies", "Copies"],
  ["activations_bytes", "activations", "Activations"],
  ["buffers_bytes", "buffers", "Buffers"],
];

/** A PlanSummary.Memory as [class, bytes, label] for each kind. */
function memoryParts(memory = {}) {
  return MEMORY_KINDS.map(([field, kind, label]) => [kind, Number(memory[field] ?? 0), label]);
}

const partsTotal = (parts) => sum(parts.map(([, amount]) => amount));

/** The keys to those kinds that any of the lists of parts has. */
function partsLegend(lists) {
  return el("p.keys", lists[0].map(([kind, , label], i) =>
    lists.some((parts) => parts[i][1] > 0) && keyView(kind, label)));
}

/** A bar that is full at the budget, or at `most` with a mark at the budget, if that is more. */
function memoryBar(memory, budgetBytes, most) {
  const view = bar(memoryParts(memory), Math.max(budgetBytes, most));
  if (most > budgetBytes && budgetBytes > 0) {
    view.append(el("i.limit", { style: `left: ${(100 * budgetBytes) / most}%` }));
  }
  return view;
}

function memoryKindsCard({ memory, peakBytes }) {
  const rows = memoryParts(memory)
    .map(([kind, bytes, label]) => [label, bytes, bar([[kind, bytes]], peakBytes)]);
  return kindsCard("memory-kinds", "Memory by kind, at the peak", rows, peakBytes, bytesView);
}

/** A column for each point of a memory curve. `nodes` are its plan's, if they are known. */
function memoryChart(curve, budgetBytes, nodes) {
  const points = curve.map(memoryParts);
  const totals = points.map(partsTotal);
  const peak = Math.max(...totals);
  if (points.length < 2 || peak === 0) return false;
  // A budget far above the peak would flatten the chart.
  const showsBudget = budgetBytes > 0 && budgetBytes < 2 * peak;
  const top = Math.max(peak, showsBudget ? budgetBytes : 0);
  const areas = MEMORY_KINDS.map(([, kind], k) => {
    const heights = points.map((parts) => 1 - partsTotal(parts.slice(0, k + 1)) / top);
    const steps = heights.map((y) => `V${y.toFixed(4)}h1`);
    return svg(`path.${kind}`, { d: `M0 1${steps.join("")}V1z` });
  });

  const readout = el("p.keys");
  const cursor = el("i.cursor");
  const point = (at) => {
    const node = nodes?.[curve[at].node];
    cursor.style.left = `${(100 * (at + 0.5)) / points.length}%`;
    readout.replaceChildren(
      el("b", totals[at] === peak && "Peak of ", bytesView(totals[at]),
        node && [" at ", nameView(node.op), node.scope && [" in ", nameView(node.scope)]]),
      ...points[at].flatMap(([kind, bytes, label], k) => points.some((parts) => parts[k][1] > 0)
        ? keyView(kind, `${label} `, bytesView(bytes)) : []));
  };
  const pointAt = ({ clientX, currentTarget }) => {
    const { left, width } = currentTarget.getBoundingClientRect();
    const at = Math.floor(((clientX - left) / width) * points.length);
    point(Math.max(0, Math.min(points.length - 1, at)));
  };
  const pointAtPeak = () => point(totals.indexOf(peak));
  pointAtPeak();

  const backward = curve.findIndex(({ node }) => nodes?.[node] && isBackward(nodes[node]));
  const passes = backward > 0
    ? [["Forward", backward], ["Backward", points.length - backward]]
    : [[nodes ? "Ops in order" : "Forward, then backward", 1]];
  const level = (kind, bytes, label) =>
    el(`span.level.${kind}`, { style: `bottom: ${(100 * bytes) / top}%` }, el("span", label));
  return el("div.card.figure", { id: "memory-curve" }, el("h2", "Memory over the step"),
    el("div.chart", { pointermove: pointAt, pointerdown: pointAt, mouseleave: pointAtPeak },
      svg("svg", { viewBox: `0 0 ${points.length} 1`, preserveAspectRatio: "none", role: "img",
        "aria-label": "Memory by kind, from the first op to the last" }, areas.reverse()),
      [0, top / 2, top].map((bytes) => level("tick", bytes, formatBytes(bytes))),
      showsBudget && level("budget", budgetBytes, "budget"),
      cursor),
    el("p.passes", passes.map(([name, size]) => el("span", { style: `flex: ${size}` }, name))),
    readout);
}
