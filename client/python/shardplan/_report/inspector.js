// The panel about one tensor: its blocks on the mesh, where it comes from and where it goes.

const FIRST_USES = 12;

const OBLIGATIONS = {
  MASK_LOOKUP: "shifts indices to its shard, and gives zeros for the others",
  DISTINCT_SEEDS: "draws random numbers that agree between copies and differ between blocks",
  KERNEL_COMMUNICATES: "runs its own collectives",
  GLOBAL_COUNT: "divides by the global element count",
  LOCAL_SHAPE: "takes local sizes in its attributes",
  BALANCE_QUERIES: "swaps half of its queries with another process, so that all do the same work",
  ROUTE_TOKENS: "sends each token to its experts by all-to-all, and the results back",
};

const NO_TENSOR = { tensor: null, repeat: null, of: null, placement: null, process: null };

/** The placements that a value has in its life, each with its label. */
function placementsOf(value) {
  const labels = new Map([[value.tensor, value.producer ? "As produced" : "As stored"]]);
  for (const tensor of placementsRead(value)) cached(labels, tensor, () => "As used");
  for (const { tensor } of value.endings) cached(labels, tensor, () => "At the end");
  return labels;
}

/** Opens the panel on a value, at the placement `shown`. Its name is as `within` a section. */
function valueLink(value, { shown = value.tensor, within } = {}) {
  const click = () => go({
    ...NO_TENSOR, tensor: value.name, repeat: value.repeat || null, of: value.stage ?? null,
    placement: [...placementsOf(value).keys()].indexOf(shown) || null,
  });
  return el("button.link", { click, "aria-haspopup": "dialog" },
    nameView(nameWithin(within, value) || "(unnamed)"));
}

function valueRole({ producer, parameter, frozen, gradientOf, isReceived }) {
  if (isReceived) return "Received from another chunk";
  if (producer?.role === "REPLAY") return "Recomputed result";
  if (gradientOf) return ["Gradient of ", valueLink(gradientOf)];
  if (producer) return isBackward(producer) ? "Backward result" : "Forward result";
  return parameter ? (frozen ? "Frozen parameter" : "Parameter") : "Input";
}

/** What each mesh dim does to the tensor, in words. */
function meshDimsInWords(tensor) {
  const { mesh } = tensor;
  return el("ul.words", mesh.shape.map((size, meshDim) => {
    const dim = tensor.cuts.findIndex((meshDims) => meshDims.includes(meshDim));
    const partial = tensor.partials.find((entry) => entry.meshDim === meshDim);
    let words = `holds ${counted(size, "copy", "copies")}`;
    if (partial) words = `holds ${counted(size, "partial value")}, to reduce by ${partial.reduce}`;
    else if (tensor.cuts[dim]?.[0] === meshDim) words = `cuts tensor dim ${dim} into ${size}`;
    else if (dim >= 0) words = `cuts each piece of tensor dim ${dim} again into ${size}`;
    return el("li", meshDimsView(mesh, [meshDim]), ` ${words}`);
  }));
}

/** What one process holds, with a bar for each tensor dim. */
function blockView(tensor, place) {
  const block = tensor.block(place);
  const bytes = tensor.localBytes(place);
  const shape = block.map(({ start, end }) => end - start).join("×") || "a scalar";
  return [
    el("p", bytes === 0 ? "It holds no elements."
      : ["It holds ", tensor.partials.length > 0 && "a partial value of ",
        `block B${tensor.blockNumber(place)}: ${shape}, `, bytesView(bytes), "."]),
    el("div.extents", block.map(({ start, end }, dim) => [
      el("span.muted", `dim ${dim}`),
      bar([["skipped", Number(start)], ["held", Number(end - start)]], Number(tensor.shape[dim])),
      el("code", `${start}:${end} of ${tensor.shape[dim]}`),
    ])),
  ];
}

/** The tensor's placements to choose from, and the chosen one on the mesh. */
function placementsView(value) {
  const { mesh } = value.tensor;
  const labels = placementsOf(value);
  const [picture, block] = [el("div"), el("div", { id: "block", "aria-live": "polite" })];
  const choose = (changes) => go(changes, { replace: true });
  const process = el("input",
    { type: "number", min: 0, input: () => choose({ process: process.value }) });
  const radios = [...labels].map((_, i) => el("input",
    { type: "radio", name: "placement", change: () => choose({ placement: i || null }) }));
  const draw = (placement, id) => {
    const radio = itemAt(radios, placement) ?? radios[0];
    const shown = [...labels.keys()][radios.indexOf(radio)];
    id ??= mesh.processAt(mesh.shape.map(() => 0));
    const place = mesh.placeOf(id);
    radio.checked = true;
    if (process.value !== id) process.value = id;
    picture.replaceChildren(el("div", meshDimsInWords(shown),
      meshGrid(shown, place, (chosen) => choose({ process: mesh.processAt(chosen) }))));
    block.replaceChildren(
      ...(place ? blockView(shown, place) : [el("p", "The mesh has no such process.")]));
  };
  const choice = ([tensor, label], i) =>
    el("label", radios[i], el("small", label), placementView(tensor, { shape: false }));
  const view = [
    el("div.choices", { role: "radiogroup", "aria-label": "Placement" }, [...labels].map(choice)),
    picture,
    el("p.note", "Each cell is a process: its block above, its id below."),
    el("label.process", "Process ", process),
    block,
  ];
  return { view, draw };
}

/** How a move gets its placement. */
function moveView(move) {
  if (move.shapeOnly) return el("small", "only its shape is read");
  if (move.reused) return el("small", `reuses a copy placed ${move.tensor.cutsText}`);
  return move.steps.map((step) => el("small", stepView(step),
    " to ", nameView(`${step.tensor.cutsText} ${step.tensor.partialsText}`.trim()),
    isCollective(step) &&
      [": ", bytesView(step.cost.bytes), " in ", secondsView(step.cost.seconds)],
    moveTiming(move) && `, ${moveTiming(move)}`));
}

function producerView(node, mesh) {
  const attrs = Object.entries(node.attrs).sort(([a], [b]) => (a < b ? -1 : 1))
    .map(([name, value]) => nameView(`${name}=${JSON.stringify(value)}`));
  const operand = (move) =>
    el("li", valueLink(move.value, { shown: move.shapeOnly ? undefined : move.tensor }),
      placementView(move.tensor), moveView(move));
  const result = (value) => el("li", valueLink(value), placementView(value.tensor));
  return [
    el("h3", "Produced by ", nameView(node.op), " in ", secondsView(node.cost.compute)),
    node.scope && el("p.note", "In ", nameView(node.scope)),
    node.role === "GIVEN" && el("p.note", "No kernel runs: this gradient is handed in."),
    node.scratchBytes > 0 &&
      el("p.note", "The kernel holds ", bytesView(node.scratchBytes), " of scratch space."),
    attrs.length > 0 && el("p.note", separated(attrs, ", ")),
    node.obligations.map(({ kind, meshDims }) => el("p.note",
      meshDims.length > 0 ? ["Over ", meshDimsView(mesh, meshDims), ", the"] : "The",
      ` kernel ${OBLIGATIONS[kind] ?? kind}.`)),
    paged(el("ul.uses"), node.operands, operand, FIRST_USES),
    node.results.length > 1 &&
      [el("h3", "All its results"), paged(el("ul.uses"), node.results, result, FIRST_USES)],
  ];
}

function usesView(value) {
  const moves = [...value.reads, ...value.endings];
  const use = (move) => {
    const result = move.reader?.results[0];
    return el("li",
      el("span",
        move.reader ? nameView(move.reader.op) : move.isSent ? "Another chunk" : "The step's end",
        result && [" → ", valueLink(result)]),
      placementView(move.tensor, { shape: false }), moveView(move));
  };
  return moves.length > 0 &&
    [el("h3", "Used by"), paged(el("ul.uses"), moves, use, FIRST_USES)];
}

/** Keeps the panel on the tensor that the address names, or closed. */
function watchInspector({ plans }) {
  const panel = document.getElementById("inspector");
  const leave = () => go(NO_TENSOR);
  panel.addEventListener("cancel", leave);
  panel.addEventListener("close", () => panel.open || leave());
  let placements;
  const draw = () => placements?.draw(address.get("placement"), address.get("process"));
  watchAddress(["tensor", "repeat", "of"], (name, repeat, stage) => {
    const values = itemAt(plans, stage ?? 0)?.named.get(name);
    const value = itemAt(values ?? [], repeat ?? 0);
    placements = value && placementsView(value);
    if (name === null) return panel.close();
    const close = el("button.close", { click: leave, "aria-label": "Close" }, "×");
    panel.replaceChildren(el("div.panel", close,
      el("h2", { id: "inspected" }, el("bdi", name || "(unnamed)")),
      value ? [
        el("p.muted", valueRole(value), ` · ${value.tensor.shapeText} ${value.tensor.dtype}`,
          value.gradient && [" · gradient ", valueLink(value.gradient)]),
        placements.view,
        value.producer && producerView(value.producer, value.tensor.mesh),
        usesView(value),
      ] : el("p.muted", "This plan has no such tensor.")));
    draw();
    if (!panel.open) panel.showModal();
    close.focus();
  });
  watchAddress(["placement", "process"], draw);
}
