// The page about a job: what was asked, the layouts compared, and the details of the chosen one.

const DEGREES = [["data", "data"], ["tensor", "tensor"], ["context", "context"],
  ["pipeline", "pipeline"], ["expert", "expert"], ["expert_tensor", "expert tensor"]];
const RECOMPUTATION = { NONE: "no", SELECTIVE: "selective", FULL: "full" };

function readCandidate(given, index) {
  const stages = (given.stages ?? [{}])
    .map((stage) => ({ ...stage, peakBytes: Number(stage.peak_memory_bytes ?? 0) }));
  return { layout: {}, time: {}, microbatches: 1, ...given, index, stages,
    cost: readCost(given.cost), peakBytes: Number(given.peak_memory_bytes ?? 0),
    fullest: highest(stages, (stage) => stage.peakBytes) };
}

/** As in "tensor 8", for each degree of at least `least`. */
function degreesOf(layout, least) {
  return DEGREES.flatMap(([field, name]) =>
    (layout[field] >= least ? `${name} ${layout[field]}` : []));
}

/** The other fields that are set. With `plain` false, those that change nothing are left out. */
function switchesOf(layout, plain) {
  const { virtual_stages: chunks, sequence_parallel: divides, zero, recompute } = layout;
  return [
    layout.micro_batch > 0 && `microbatch ${layout.micro_batch}`,
    chunks > (plain ? 0 : 1) && counted(chunks, "virtual stage"),
    plain && layout.stage_layers && `stages of ${layout.stage_layers.join(", ")} layers`,
    zero > (plain ? -1 : 0) && `ZeRO-${zero}`,
    divides ? "sequence parallel" : plain && divides === false && "no sequence parallelism",
    recompute && (plain || recompute !== "NONE") && `${RECOMPUTATION[recompute]} recomputation`,
  ].filter(Boolean);
}

/** The experts' degrees divide the same devices again, so they are no part of the product. */
function layoutTitle({ layout: { expert, expert_tensor, ...others } }) {
  return [degreesOf(others, 2).join(" × ") || "one device",
    ...degreesOf({ expert, expert_tensor }, 2)].join(", ");
}

const statedLayout = (layout = {}) => [...degreesOf(layout, 1), ...switchesOf(layout, true)];

/** A step's time as [class, seconds, label], in parts that add up to it. */
function timeParts({ time, cost }) {
  const kernels = KERNEL_KINDS.map((kind) => [kind, readCost(time[kind]).compute, TIME_KINDS[kind]]);
  return [...kernels, ["communication", cost.communication - cost.hidden, "Exposed communication"],
    ["idle", cost.idle, "Idle"]];
}

function jobHeader(request, job) {
  const [batch, length] = [request.global_batch, request.sequence_length].map(Number);
  const fixed = statedLayout(request.layout);
  return el("header", el("p.brand", "shardplan"),
    el("h1", nameView(`Training ${job.model?.description}`)),
    el("p.subtitle", `On ${job.hardware}`),
    el("p.muted", separated([
      `${counted(batch, "sequence")} of ${counted(length, "token")} in a step`,
      `with ${job.trainer?.name}`,
      fixed.length > 0 && `fixed: ${fixed.join(", ")}`,
    ], " · ")));
}

function nothingFitsView({ layout }, { devices_needed: needed }, [least], budgetBytes) {
  const fixed = statedLayout(layout).length > 0;
  return el("p.card.alert", { id: "nothing-fits", role: "alert" }, el("b", "Nothing fits. "),
    least && ["The smallest layout needs ", bytesView(least.peakBytes),
      " on a device, which may allocate ", bytesView(budgetBytes), ". "],
    needed ? `A layout fits on ${counted(Number(needed), "device")}.`
      : !fixed && "No larger number of devices was found on which a layout fits.",
    fixed && " Only layouts with the fixed fields were tried.");
}

function candidatesView(candidates, budgetBytes, buttons) {
  const slowest = Math.max(...candidates.map(({ cost }) => cost.seconds));
  const most = Math.max(...candidates.map(({ peakBytes }) => peakBytes));
  const cells = (candidate) => [
    [buttons[candidate.index], !candidate.fits && el("span.tag", "does not fit"),
      !candidate.runnable && el("span.tag", "cannot run"),
      el("small", switchesOf(candidate.layout, false).join(" · "))],
    el("span.gauge", bar(timeParts(candidate), slowest), secondsView(candidate.cost.seconds)),
    el("span.gauge", memoryBar(candidate.fullest.memory, budgetBytes, most),
      bytesView(candidate.peakBytes)),
    [countView(Math.round(candidate.tokens_per_second ?? 0)), el("span.unit", " tokens/s"),
      el("small", `${formatShare(candidate.mfu, 1)} MFU`)],
  ];
  const columns = [["Layout", "what"], ["Step time", "where"],
    [`Peak memory, of ${formatBytes(budgetBytes)}`, "how"], ["Tokens a second", "number"]];
  return sectionView("candidates", candidates.length > 1 ? "Layouts" : "Layout",
    candidates.length > 1 && el("span.muted",
      `${candidates[0].fits ? "Quickest" : "Smallest"} first. Select one for its details.`),
    el("div.card", pagedTable("stages", columns, candidates, cells, FIRST_ROWS),
      el("div.legends", partsLegend(candidates.map(timeParts)),
        partsLegend(candidates.map(({ fullest }) => memoryParts(fullest.memory))))));
}

function sentencesView(sentences = []) {
  return sentences.length > 0 && el("ul.sentences", sentences.map((text) => el("li", text)));
}

function freePlanView({ free_plan: free }, candidates, budgetBytes) {
  const { step_seconds: seconds, gain = 0, candidate = 0 } = free;
  return sectionView("free-plan", "Placing every tensor freely", "", el("div.card.figure",
    el("p.value", el("strong", shareView(gain)), " ",
      el("span.muted", "less time than the first layout")),
    el("p", "On the mesh of ", layoutTitle(candidates[candidate]), ", a step takes ",
      secondsView(seconds), " and ", bytesView(Number(free.peak_memory_bytes ?? 0)), " of ",
      bytesView(budgetBytes), "."),
    sentencesView(free.parallelism)));
}

function configView({ config, runnable }, trainer) {
  const text = el("pre", { tabindex: 0 }, config);
  const copy = el("button.link", {
    "aria-live": "polite",
    async click() {
      try {
        await navigator.clipboard.writeText(config);
        copy.textContent = "Copied";
      } catch {
        getSelection().selectAllChildren(text);
        copy.textContent = "Selected: now copy it";
      }
    },
  }, "Copy");
  return config && sectionView("config",
    runnable ? `Config for ${trainer}` : `Why ${trainer} cannot run it`, runnable && copy,
    el("div.card", text));
}

/** Each stage's memory, and the chosen stage's over the step, which only some layouts have. */
function jobMemoryView({ layout, stages, fullest, peakBytes }, budgetBytes) {
  const details = el("div");
  const choose = (stage) => {
    press(stage);
    const curve = stages[stage].memory_curve;
    details.replaceChildren(el("div.figures.wide", memoryKindsCard(stages[stage]),
      curve ? memoryChart(curve, budgetBytes)
        : el("p.card.empty", "Only the first layout comes with its memory over the step.")));
  };
  const { buttons, press } = choiceButtons(stages.map((_, i) => `Stage ${i}`), choose);
  choose(stages.indexOf(fullest));
  const cells = (stage) => {
    const layers = (layout.stage_layers ?? []).filter((_, i) => i % stages.length === stage);
    return [
      [buttons[stage], el("span.muted", ` · ${counted(sum(layers), "layer")}`)],
      el("span.gauge", memoryBar(stages[stage].memory, budgetBytes, peakBytes),
        bytesView(stages[stage].peakBytes)),
    ];
  };
  const columns = [["Stage", "what"], [`Peak memory, of ${formatBytes(budgetBytes)}`, "where"]];
  return sectionView("job-memory", "Memory",
    stages.length > 1 && el("span.muted", "Select a stage for its details."),
    stages.length > 1 &&
      el("div.card", pagedTable("ranks", columns, range(stages.length), cells, FIRST_ROWS)),
    details,
    el("p.note", "Copies are weights and activations that were gathered or cast."));
}

function candidateViews(candidate, job, budgetBytes) {
  const { cost, peakBytes, fits } = candidate;
  const speed = figureCard("speed", "Tokens a second",
    countView(Math.round(candidate.tokens_per_second ?? 0)), `${formatShare(candidate.mfu, 1)} MFU`,
    bar([["held", candidate.mfu]], 1),
    job.median_error > 0 && el("p", "Half of the published runs are predicted within ",
      shareView(job.median_error), ", and 9 in 10 within ", shareView(job.high_error),
      ". The assumptions below say if this job may be further off."));
  const memory = figureCard("memory", "Peak memory", bytesView(peakBytes),
    ["of ", bytesView(budgetBytes), ` (${formatShare(peakBytes, budgetBytes)})`],
    memoryBar(candidate.fullest.memory, budgetBytes, peakBytes),
    el("p", fits ? "It fits, with " : "It does not fit, by ",
      bytesView(Math.abs(budgetBytes - peakBytes)), fits ? " to spare." : "."));
  return [
    sectionView("chosen", `${candidate.index + 1}. ${layoutTitle(candidate)}`, "",
      sentencesView(candidate.parallelism),
      el("div.figures", speed, timeCard(candidate), memory),
      el("div.figures", timeKindsCard(candidate)),
      cost.hidden > 0 &&
        el("p.note", "Kinds count their hidden time too, so they add up to more than the step.")),
    configView(candidate, job.trainer?.name),
    scheduleView(candidate, candidate.microbatches),
    jobMemoryView(candidate, budgetBytes),
  ].filter(Boolean);
}

function assumptionsView({ measured }, { assumptions = [], calibration = 1 }) {
  const layout = statedLayout(measured?.layout).join(", ");
  const calibrated = measured && `A step${layout && ` with ${layout}`} was measured at ` +
    `${formatSeconds(measured.step_seconds)}, so every time is ${calibration.toFixed(3)} times ` +
    "the cost model's.";
  const sentences = [calibrated, ...assumptions].filter(Boolean);
  return sentences.length > 0 &&
    sectionView("assumptions", "What was assumed", "", sentencesView(sentences));
}

function jobViews({ request, job }) {
  const candidates = (job.candidates ?? []).map(readCandidate);
  const budgetBytes = Number(job.memory_budget_bytes ?? 0);
  document.title = `Training ${job.model?.description} · shardplan`;
  const details = el("div");
  const { buttons, press } = choiceButtons(
    candidates.map((candidate, i) => `${i + 1}. ${layoutTitle(candidate)}`),
    (i) => go({ layout: i + 1 }));
  if (candidates.length > 0) {
    watchAddress(["layout"], (number) => {
      const chosen = itemAt(candidates, number - 1) ?? candidates[0];
      press(chosen.index);
      details.replaceChildren(...candidateViews(chosen, job, budgetBytes));
    });
  }
  return [
    jobHeader(request, job),
    !candidates[0]?.fits && nothingFitsView(request, job, candidates, budgetBytes),
    candidates.length > 0 && candidatesView(candidates, budgetBytes, buttons),
    job.free_plan && freePlanView(job, candidates, budgetBytes),
    details,
    assumptionsView(request, job),
  ];
}
