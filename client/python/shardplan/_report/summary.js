// The top of the page: what was planned, and the figures that decide whether it will do.

const TIME_KINDS = {
  forward: "Forward kernels",
  backward: "Backward kernels",
  weights: "Resharding weights",
  gradients: "Resharding gradients",
  activations: "Resharding activations",
};
const MEMORY_KINDS = {
  weights_bytes: "Weights",
  gradients_bytes: "Gradients",
  optimizer_state_bytes: "Optimizer state",
  activations_bytes: "Activations",
  copies_bytes: "Copies",
};

function planTitle({ mesh, training }) {
  const sizes = mesh.shape.map((size, dim) => (mesh.named ? `${mesh.labels[dim]}=${size}` : size));
  return `${training ? "Training step" : "Forward pass"} on ` +
    (mesh.named ? sizes.join(" × ") : `a mesh of ${sizes.join(" × ")}`);
}

function headerView(plan) {
  const { mesh, nodes } = plan;
  const backward = nodes.filter(isBackward).length;
  const elements = sum(plan.inputs.map((input) => (input.parameter ? input.tensor.elements : 0)));
  const dims = mesh.shape.map((size, dim) => [meshDimsView(mesh, [dim]), ` of ${size}`]);
  return el("header",
    el("p.brand", "shardplan"),
    el("h1", nameView(planTitle(plan))),
    el("p.muted", separated([
      counted(mesh.size, "process", "processes"),
      !mesh.named && ["mesh dims ", separated(dims, ", ")],
      elements > 0 && `${formatElements(elements)} parameters`,
      plan.training
        ? `${counted(nodes.length - backward, "op")} forward, ${formatCount(backward)} backward`
        : counted(nodes.length, "op"),
      el("span", { title: plan.fingerprint }, "fingerprint ",
        el("code", plan.fingerprint.slice(0, 12))),
    ], " · ")));
}

function figureCard(id, title, figure, aside, ...details) {
  return el("div.card.figure", { id },
    el("h2", title), el("p.value", el("strong", figure), " ", el("span.muted", aside)), details);
}

function keyView(kind, ...text) {
  return el(`span.key.${kind}`, text);
}

function timeCard({ cost }) {
  return figureCard("time", "Step time", secondsView(cost.seconds),
    `${formatShare(cost.communication, cost.seconds)} communication`,
    costBar(cost, cost.seconds),
    el("p", keyView("compute", secondsView(cost.compute), " in kernels"),
      keyView("communication", secondsView(cost.communication), " in collectives")));
}

function gapCard({ cost: { seconds }, boundSeconds }) {
  const unknown = (why) => figureCard("gap", "Gap", "Not known", "", el("p", why));
  if (boundSeconds === undefined) {
    return unknown("The plan follows its pins. Nothing was searched, so there is no lower bound.");
  }
  if (boundSeconds <= 0 && seconds > 0) return unknown("The lower bound is 0.");
  return figureCard("gap", "Gap", formatGap(seconds, boundSeconds), "above the lower bound",
    bar([["bound", boundSeconds], ["slack", seconds - boundSeconds]], seconds),
    el("p", "No plan in the search space beats ", secondsView(boundSeconds), "."));
}

function peakView(node) {
  if (node === undefined) return el("p", "Reached before the first op.");
  const { op, scope, section, results: [result] } = node;
  const place = scope || (isLayer(section) && section.name);
  return el("p", "Reached at ", nameView(op), place && [" in ", nameView(place)],
    result?.name && [", which makes ", valueLink(result, { within: section })], ".");
}

function memoryCard({ peakBytes, budgetBytes, memory, nodes }) {
  return figureCard("memory", "Peak memory", bytesView(peakBytes),
    budgetBytes > 0
      ? ["of ", bytesView(budgetBytes), ` (${formatShare(peakBytes, budgetBytes)})`]
      : "with no budget",
    bar([["held", peakBytes]], budgetBytes || peakBytes),
    memory && peakView(nodes[memory.node]));
}

/** Rows are [label, amount, bar]. A kind that the plan has none of is left out. */
function kindsCard(id, title, rows, whole, amountView) {
  const row = ([label, amount, share]) => amount > 0 && el("li", el("span", label), share,
    amountView(amount), el("span.muted", formatShare(amount, whole)));
  return whole > 0 && el("div.card.figure", { id }, el("h2", title), el("ul.kinds", rows.map(row)));
}

function timeKindsCard({ time, cost: { seconds } }) {
  const rows = Object.entries(TIME_KINDS).map(([field, label]) => {
    const cost = readCost(time[field]);
    return [label, cost.seconds, costBar(cost, seconds)];
  });
  return kindsCard("time-kinds", "Time by kind", rows, seconds, secondsView);
}

function memoryKindsCard({ memory, peakBytes }) {
  const rows = Object.entries(MEMORY_KINDS).map(([field, label]) => {
    const bytes = Number(memory[field] ?? 0);
    return [label, bytes, bar([["held", bytes]], peakBytes)];
  });
  return kindsCard("memory-kinds", "Memory by kind, at the peak", rows, peakBytes, bytesView);
}

function summaryView(plan) {
  return el("section", { id: "summary", "aria-label": "Summary" },
    el("div.figures", timeCard(plan), gapCard(plan), memoryCard(plan)),
    el("div.figures", timeKindsCard(plan), plan.memory && memoryKindsCard(plan)),
    el("p.note", "Estimated by the cost model, for one step of the busiest process. " +
      "Kernels and collectives do not overlap."));
}

function sectionView(id, title, aside, ...content) {
  return el("section", { id }, el("div.heading", el("h2", title), aside), content);
}
