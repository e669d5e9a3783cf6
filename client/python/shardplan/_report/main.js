// Starts the page. The scripts of this folder are joined into one module, so they share a scope
// and do nothing until all are defined.

/** The embedded JSON: a plan with its mesh and its memory budget, or a job with its request. */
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

/** The sections about one of the step's plans, below its figures. */
function planViews(step, plan) {
  return [trafficView(plan), reshardsView(plan), zeroView(plan), replaysView(plan),
    modelView(step, plan)].filter(Boolean);
}

function stepViews(step) {
  const [plan] = step.plans;
  document.title = `${planTitle(step)} · shardplan`;
  addEventListener("keydown", goToSearch);
  const views = step.pipeline
    ? [summaryView(step), ...pipelineViews(step)]
    : [summaryView(step, kindsView(step, plan)), ...planViews(step, plan)];
  watchAddress(["search"], (query) => step.showSearch?.(query ?? ""));
  watchInspector(step);
  return [headerView(step), ...views];
}

async function main() {
  const page = document.querySelector("main");
  try {
    const data = await readData();
    const views = data.job ? jobViews(data) : stepViews(readStep(data));
    page.replaceChildren(...views.filter(Boolean));
    addEventListener("popstate", followAddress);
    if (address.has("search")) document.getElementById("model")?.scrollIntoView();
  } catch (error) {
    page.replaceChildren(el("p.empty", { role: "alert" }, `The plan cannot be shown: ${error}`));
    throw error;
  } finally {
    page.removeAttribute("aria-busy");
  }
}

addEventListener("DOMContentLoaded", main);
