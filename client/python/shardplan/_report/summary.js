// The top of the page: what was planned, and the figures that decide whether it will do.

function planTitle({ mesh, training }) {
  const sizes = mesh.shape.map((size, dim) => (mesh.named ? `${mesh.labels[dim]}=${size}` : size));
  return `${training ? "Training step" : "Forward pass"} on ` +
    (mesh.named ? sizes.join(" × ") : `a mesh of ${sizes.join(" × ")}`);
}

function parametersOf(plan) {
  return plan.inputs.filter((input) => input.parameter).map((input) => input.tensor);
}

function headerView(plan) {
  const { mesh, nodes } = plan;
  const backward = nodes.filter(isBackward).length;
  const elements = sum(parametersOf(plan).map((tensor) => tensor.elements));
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

function memoryCard(plan) {
  const { peakBytes, budgetBytes } = plan;
  const stored = sum(parametersOf(plan).map((tensor) => tensor.localBytes()));
  return figureCard("memory", "Peak memory", bytesView(peakBytes),
    budgetBytes > 0
      ? ["of ", bytesView(budgetBytes), ` (${formatShare(peakBytes, budgetBytes)})`]
      : "with no budget",
    bar([["stored", stored], ["working", peakBytes - stored]], budgetBytes || peakBytes),
    el("p", keyView("stored", bytesView(stored), " parameters"),
      keyView("working", bytesView(peakBytes - stored),
        plan.training ? " optimizer state, activations, gradients" : " inputs, activations")));
}

function summaryView(plan) {
  return el("section", { id: "summary", "aria-label": "Summary" },
    el("div.figures", timeCard(plan), gapCard(plan), memoryCard(plan)),
    el("p.note", "Estimated by the cost model, for one step of the busiest process. " +
      "Kernels and collectives do not overlap."));
}

function sectionView(id, title, aside, ...content) {
  return el("section", { id }, el("div.heading", el("h2", title), aside), content);
}
