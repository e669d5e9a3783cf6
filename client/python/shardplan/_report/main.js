// Starts the page. The scripts of this folder are joined into one module, so they share a scope
// and do nothing until all are defined.

/** The embedded JSON: the mesh, the memory budget and the PlanGraphResponse. */
async function readData() {
  const packed = atob(document.getElementById("data").textContent);
  const stream = new ReadableStream({
    start(controller) {
      controller.enqueue(new Uint8Array(packed.length).map((_, i) => packed.charCodeAt(i)));
      controller.close();
    },
  });
  // Unlike a Blob or a Response, these streams finish before the load event, so that a headless
  // browser's screenshot or PDF has the plan in it.
  const reader = stream
    .pipeThrough(new DecompressionStream("gzip"))
    .pipeThrough(new TextDecoderStream())
    .getReader();
  let text = "";
  for (let chunk; !(chunk = await reader.read()).done; ) text += chunk.value;
  return JSON.parse(text);
}

/** The sections about one plan, below its figures. */
function planViews(plan) {
  return [trafficView(plan), reshardsView(plan), zeroView(plan), replaysView(plan), modelView(plan)]
    .filter(Boolean);
}

async function main() {
  const page = document.querySelector("main");
  try {
    const step = readStep(await readData());
    const [plan] = step.plans;
    document.title = `${planTitle(step)} · shardplan`;
    page.replaceChildren(headerView(step), ...(step.pipeline
      ? [summaryView(step), ...pipelineViews(step)]
      : [summaryView(step, kindsView(plan)), ...planViews(plan)]));
    addEventListener("keydown", goToSearch);
  } catch (error) {
    page.replaceChildren(el("p.empty", { role: "alert" }, `The plan cannot be shown: ${error}`));
    throw error;
  } finally {
    page.removeAttribute("aria-busy");
  }
}

addEventListener("DOMContentLoaded", main);
