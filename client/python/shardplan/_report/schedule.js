// Draws a pipeline's 1F1B schedule, in the order that core/program/schedule.h gives it.

const PASSES_DRAWN = 32; // Each way on one stage, unless filling the pipeline takes more.

/** A stage's passes in order. A chunk's number is among those of all the stages. */
function passesOf(stage, warmups, perStage, microbatches) {
  const stages = warmups.length;
  const pass = (backward, index) => {
    const round = Math.floor(index / stages);
    const own = backward ? perStage - 1 - (round % perStage) : round % perStage;
    const microbatch = Math.floor(round / perStage) * stages + (index % stages);
    return { stage, backward, microbatch, chunk: own * stages + stage };
  };
  const [count, warmup] = [microbatches * perStage, warmups[stage]];
  return range(count + warmup).flatMap((i) => [
    ...(i < count ? [pass(false, i)] : []), ...(i >= warmup ? [pass(true, i - warmup)] : [])]);
}

/** All passes with their `start` and `end`. Each waits for its stage, and for its microbatch. */
function runSchedule(chunks, warmups, microbatches) {
  const queues = warmups.map((_, stage) =>
    passesOf(stage, warmups, chunks.length / warmups.length, microbatches).reverse());
  const clocks = warmups.map(() => 0);
  const reached = range(microbatches).map(() => ({ place: 0, seconds: 0 }));
  const placeOf = ({ backward, chunk }) => (backward ? 2 * chunks.length - 1 - chunk : chunk);
  const isReady = (pass) => pass && reached[pass.microbatch].place === placeOf(pass);
  const done = [];
  for (let before = -1; before < done.length; ) {
    before = done.length;
    queues.forEach((queue, stage) => {
      while (isReady(queue.at(-1))) {
        const pass = queue.pop();
        const start = Math.max(clocks[stage], reached[pass.microbatch].seconds);
        const field = pass.backward ? "backward_seconds" : "forward_seconds";
        clocks[stage] = start + (chunks[pass.chunk][field] ?? 0);
        reached[pass.microbatch] = { place: placeOf(pass) + 1, seconds: clocks[stage] };
        done.push({ ...pass, start, end: clocks[stage] });
      }
    });
  }
  return done;
}

/** `chunks` and `stages` are as a PlanGraphResponse.Pipeline has them. */
function scheduleView({ chunks = [], stages }, microbatches) {
  if (stages.length < 2) return false;
  const rounds = Math.max(2, Math.floor(PASSES_DRAWN / chunks.length));
  const drawn = Math.min(microbatches, rounds * stages.length);
  const passes = runSchedule(chunks, stages.map(({ warmup = 0 }) => warmup), drawn);
  const seconds = highest(passes, (pass) => pass.end)?.end;
  if (!seconds) return false;
  const kindOf = ({ backward, microbatch }) =>
    (backward ? "backward" : "forward") + (microbatch === 0 ? ".first" : "");
  const x = (time) => ((1000 * time) / seconds).toFixed(2);
  const box = ({ stage, start, end }) => `M${x(start)} ${stage + 0.08}H${x(end)}v.84H${x(start)}z`;
  const about = `${counted(microbatches, "microbatch", "microbatches")} under 1F1B` +
    (chunks.length > stages.length ? `, ${chunks.length / stages.length} chunks to a stage` : "");
  return sectionView("schedule", "Pipeline schedule", el("span.muted", about),
    el("div.card.figure",
      el("div.lanes",
        el("ol", stages.map((_, stage) => el("li", `Stage ${stage}`))),
        svg("svg", { viewBox: `0 0 1000 ${stages.length}`, preserveAspectRatio: "none",
          role: "img", "aria-label": "The passes of each stage, in time" },
        groupBy(passes, kindOf).map((alike) =>
          svg(`path.${kindOf(alike[0])}`, { d: alike.map(box).join("") })))),
      el("p.keys", keyView("forward", "Forward"), keyView("backward", "Backward"),
        "The first microbatch is in full colour, and gaps are idle time."),
      el("p.note", drawn < microbatches ? `Only ${drawn} microbatches are drawn, and their passes`
        : "The passes", " take ", secondsView(seconds), ".",
      drawn < microbatches && " The others lengthen the steady middle.")));
}
