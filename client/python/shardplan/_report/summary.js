// The top of the page: what was planned, and the figures that decide whether it will do.

const TIME_KINDS = {
  forward: "Forward kernels",
  backward: "Backward kernels",
  recomputation: "Recomputation",
  optimizer: "Optimizer",
  weights: "Resharding weights",
  gradients: "Resharding gradients",
  activations: "Resharding activations",
  sends: "Between stages",
};
const KERNEL_KINDS = ["forward", "backward", "recomputation", "optimizer"];

function meshTitle(mesh) {
  const sizes = mesh.shape.map((size, dim) => (mesh.named ? `${mesh.labels[dim]}=${size}` : size));
  return `${mesh.named ? "" : "a mesh of "}${sizes.join(" × ")}`;
}

function planTitle({ mesh, training, description }) {
  return `${training ? "Training step" : "Forward pass"} ` +
    (description ? `of ${description.model}` : `on ${meshTitle(mesh)}`);
}

function headerView(step) {
  const { mesh, plans, microbatches, fingerprint, description } = step;
  const nodes = plans.flatMap((plan) => plan.nodes);
  const backward = nodes.filter(isBackward).length;
  return el("header",
    el("p.brand", "shardplan"),
    el("h1", nameView(planTitle(step))),
    description && el("p.subtitle", `On ${description.hardware}`),
    el("p.muted", separated([
      description ? nameView(meshTitle(mesh)) : counted(mesh.size, "process", "processes"),
      step.training
        ? `${counted(nodes.length - backward, "op")} forward, ${formatCount(backward)} backward`
        : counted(nodes.length, "op"),
      microbatches > 1 && `${formatCount(microbatches)} microbatches`,
      el("span", { title: fingerprint }, "fingerprint ", el("code", fingerprint.slice(0, 12))),
    ], " · ")),
    description && el("dl.parallelism", (description.parallelism ?? []).map((sentence, dim) =>
      [el("dt", meshDimsView(mesh, [dim])), el("dd", sentence)])));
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
    `${formatShare(cost.communication - cost.hidden, cost.seconds)} ` +
      (cost.hidden > 0 ? "exposed communication" : "communication"),
    costBar(cost, cost.seconds),
    el("p", keyView("compute", secondsView(cost.compute), " in kernels"),
      keyView("communication", secondsView(cost.communication), " in collectives",
        cost.hidden > 0 && [", of which ", secondsView(cost.hidden), " is hidden"]),
      cost.idle > 0 && keyView("idle", secondsView(cost.idle), " idle")));
}

function gapCard({ cost: { seconds }, boundSeconds, gapMissed }) {
  const unknown = (why) => figureCard("gap", "Gap", "Not known", "", el("p", why));
  if (boundSeconds === undefined) {
    return unknown("The plan follows its pins. Nothing was searched, so there is no lower bound.");
  }
  if (boundSeconds <= 0 && seconds > 0) return unknown("The lower bound is 0.");
  return figureCard("gap", "Gap", formatGap(seconds, boundSeconds), "above the lower bound",
    bar([["bound", boundSeconds], ["slack", seconds - boundSeconds]], seconds),
    el("p", "No plan in the search space beats ", secondsView(boundSeconds), ".",
      gapMissed && " The requested gap was missed, so a quicker plan may exist."));
}

function peakView({ stage, nodes, memory }) {
  const node = nodes[memory.node];
  const reached = stage === undefined ? "Reached" : `Reached in stage ${stage},`;
  if (node === undefined) return el("p", `${reached} before the first op.`);
  const { op, scope, section, results: [result] } = node;
  const place = scope || (isLayer(section) && section.name);
  return el("p", `${reached} at `, nameView(op), place && [" in ", nameView(place)],
    result?.name && [", which makes ", valueLink(result, { within: section })], ".");
}

function memoryCard({ peakBytes, budgetBytes, plans }) {
  const fullest = highest(plans, (plan) => plan.peakBytes);
  return figureCard("memory", "Peak memory", bytesView(peakBytes),
    budgetBytes > 0
      ? ["of ", bytesView(budgetBytes), ` (${formatShare(peakBytes, budgetBytes)})`]
      : "with no budget",
    fullest.memory ? memoryBar(fullest.memory, budgetBytes, peakBytes)
      : bar([["held", peakBytes]], budgetBytes || peakBytes),
    fullest.memory && peakView(fullest));
}

/** Rows are [label, amount, bar]. A kind that the plan has none of is left out. */
function kindsCard(id, title, rows, whole, amountView) {
  const row = ([label, amount, share]) => amount > 0 && el("li", el("span", label), share,
    amountView(amount), el("span.muted", formatShare(amount, whole)));
  return whole > 0 && el("div.card.figure", { id }, el("h2", title), el("ul.kinds", rows.map(row)));
}

function timeKindsCard({ time, cost: { seconds, idle } }) {
  const rows = Object.entries(TIME_KINDS).map(([field, label]) => {
    const cost = readCost(time[field]);
    const kernels = [KERNEL_KINDS.includes(field) ? field : "compute", cost.compute];
    return [label, cost.seconds, bar([kernels, ["communication", cost.communication]], seconds)];
  });
  rows.push(["Idle", idle, bar([["idle", idle]], seconds)]);
  return kindsCard("time-kinds", "Time by kind", rows, seconds, secondsView);
}

function kindsView({ budgetBytes }, plan) {
  const chart = memoryChart(plan.memoryCurve, budgetBytes, plan.nodes);
  return [el("div.figures", timeKindsCard(plan), plan.memory && memoryKindsCard(plan)),
    chart && el("div.figures", chart)];
}

function summaryView(step, ...details) {
  return el("section", { id: "summary", "aria-label": "Summary" },
    el("div.figures", timeCard(step), gapCard(step), memoryCard(step)),
    details,
    el("p.note", "Estimated by the cost model, for one step of the busiest process. ",
      step.plans.some((plan) => plan.cost.hidden > 0)
        ? "Kinds and layers count their hidden time too, so they add up to more than the step."
        : "Kernels and collectives do not overlap."));
}

function sectionView(id, title, aside, ...content) {
  return el("section", { id }, el("div.heading", el("h2", title), aside), content);
}
