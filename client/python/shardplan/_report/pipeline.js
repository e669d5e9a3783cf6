// The stages of a pipeline, what they send each other, and the plan of the chosen one.

/** As in "0..2, 5". */
function formatRuns(numbers) {
  const runs = [];
  for (const number of distinct(numbers).sort((a, b) => a - b)) {
    if (runs.at(-1)?.last === number - 1) runs.at(-1).last = number;
    else runs.push({ first: number, last: number });
  }
  return runs.map(({ first, last }) => (last > first ? `${first}..${last}` : first)).join(", ");
}

/** `buttons` has one for each stage. */
function stagesView({ mesh, plans, pipeline, cost, budgetBytes, peakBytes }, buttons) {
  const cells = (plan) => {
    const segments = pipeline.chunks.filter((chunk) => chunk.stage === plan.stage)
      .map(({ first, count }) => formatRuns(range(count).map((i) => first + i)));
    return [
      [buttons[plan.stage], el("small", `segments ${segments.join(", ")}`)],
      el("span.gauge", costBar(plan.cost, cost.seconds), secondsView(plan.cost.seconds)),
      el("span.gauge", memoryBar(plan.memory, budgetBytes, peakBytes), bytesView(plan.peakBytes)),
      bytesView(plan.cost.bytes),
    ];
  };
  const columns = [["Stage", "what"], ["Busy time", "where"], ["Peak memory", "how"],
    ["Sent", "number"]];
  const about = el("span.muted", `${counted(pipeline.chunks.length, "chunk")} along `,
    meshDimsView(mesh, [pipeline.meshDim]), ` · ${formatShare(pipeline.bubble, 1)} bubble`);
  return sectionView("stages", "Stages", about,
    el("div.card", pagedTable("stages", columns, plans, cells, FIRST_ROWS),
      el("div.legends",
        el("p.keys", keyView("compute", "Kernels"), keyView("communication", "Collectives")),
        partsLegend(plans.map(({ memory }) => memoryParts(memory))))),
    pipeline.tied.map(({ name, chunks }) => el("p.note", nameView(name),
      ` is stored by chunks ${formatRuns(chunks)}, which sum its gradient once a step.`)));
}

function transfersView({ pipeline: { transfers } }) {
  const alike = groupBy(transfers, ({ from, to, ending }) =>
    [to - from, ending.tensor.id, ending.send.seconds].join());
  const cells = (items) => {
    const [{ from, to, ending: { value, tensor, send } }] = items;
    return [
      [valueLink(value, { shown: tensor }), el("small", to > from ? "forward" : "backward",
        items.length > 1 && `, and ${formatCount(items.length - 1)} more like it`)],
      placementView(tensor),
      ["from", "to"].map((end) => formatRuns(items.map((item) => item[end]))).join(" → "),
      bytesView(send.bytes),
      secondsView(send.seconds),
    ];
  };
  const columns = [["Tensor", "what"], ["Sent as", "where"], ["Chunks", "how"],
    ["Sent by each", "number"], ["Time of each", "number"]];
  return transfers.length > 0 && sectionView("transfers", "Transfers of each microbatch", "",
    el("div.card", pagedTable("reshards", columns, alike, cells, FIRST_RESHARDS)));
}

/** Only the chosen stage's plan is on the page. At first that is the busiest. */
function pipelineViews(step) {
  const details = el("div");
  const { buttons, press } =
    choiceButtons(step.plans.map(({ stage }) => `Stage ${stage}`), (stage) => go({ stage }));
  watchAddress(["stage"], (stage) => {
    const plan = itemAt(step.plans, stage) ?? highest(step.plans, ({ cost }) => cost.seconds);
    press(plan.stage);
    const about = el("span.muted", "All below is about this stage. Choose another above.");
    details.replaceChildren(
      sectionView("stage", `Stage ${plan.stage}`, about, kindsView(step, plan)),
      ...planViews(step, plan));
  });
  return [stagesView(step, buttons), scheduleView(step.pipeline.given, step.microbatches),
    transfersView(step), details];
}
