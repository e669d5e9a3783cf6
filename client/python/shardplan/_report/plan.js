// Reads a PlanGraphResponse from Protobuf's JSON, which leaves out what is zero or empty and
// writes 64-bit integers as strings, into linked objects:
//
//   value    a named tensor: its `tensor` as stored or produced, its `producer`, the operands that
//            are its `reads`, and the `endings` that bring it to an output's placement
//   move     a value on its way to the placement `tensor`, by `steps`. An operand is a move too
//   node     a kernel, with its `operands` and `results`
//   section  its `inputs`, and its `forward` and `backward` nodes. These are its rows on the page
//   group    `sections` that are planned alike, as the plan's summary states them
//
// The costs of moves and nodes are for one microbatch, and all others for the step.

/** The whole step. Its `plans` are those of its stages, or else the only one. */
function readStep({ process_mesh, memory_budget_bytes, plan }) {
  const mesh = new Mesh(process_mesh);
  const microbatches = plan.microbatches ?? 1;
  const plans = (plan.pipeline?.stages.map((stage) => stage.plan) ?? [plan])
    .map((given) => readPlan(mesh, microbatches, given));
  return {
    mesh,
    microbatches,
    plans,
    description: plan.description, // A plan from an older server has none.
    pipeline: plan.pipeline && readPipeline(plan.pipeline, plans),
    training: plans.some(({ nodes }) => nodes.some(isBackward)),
    cost: readCost(plan.cost),
    boundSeconds: plan.lower_bound_seconds,
    gapMissed: plan.gap_missed ?? false,
    peakBytes: Number(plan.peak_memory_bytes ?? 0),
    // The largest int64 lifts the hardware's budget.
    budgetBytes: Number(memory_budget_bytes) < 2 ** 63 ? Number(memory_budget_bytes) : 0,
    fingerprint: plan.fingerprint ?? "",
  };
}

/** Also gives each plan its `stage` and its traffic to others, and marks what it exchanges. */
function readPipeline(given, plans) {
  const { mesh_dim: meshDim = 0, bubble = 0, tied_parameters: tied = [] } = given;
  const chunks = given.chunks.map(({ stage = 0, first_segment: first = 0, segment_count: count }) =>
    ({ stage, first, count }));
  const planOf = (chunk) => plans[chunks[chunk].stage];
  plans.forEach((plan, stage) => {
    plan.stage = stage;
    const sends = { kind: "between stages", meshDims: [meshDim], cost: readCost(plan.time.sends) };
    if (isCollective(sends)) plan.traffic.push(sends);
    for (const value of [...plan.named.values()].flat()) value.stage = stage;
  });
  const transfers = (given.transfers ?? []).map((transfer) => {
    const { from_chunk: from = 0, to_chunk: to = 0, output = 0, name } = transfer;
    const ending = planOf(from).endings[output];
    ending.isSent = true;
    planOf(to).values.get(name).isReceived = true;
    return { from, to, ending };
  });
  return { given, meshDim, bubble, chunks, transfers, tied };
}

function readPlan(mesh, microbatches, plan) {
  const values = new Map();
  const named = new Map(); // A recomputed result repeats its name, and some results have none.
  const define = (name, spec, details) => {
    const value = { name, tensor: mesh.tensor(spec), reads: [], endings: [], ...details };
    values.set(name, value);
    value.repeat = cached(named, name, () => []).push(value) - 1;
    return value;
  };

  const inputs = (plan.inputs ?? []).map(({ name, tensor, parameter = false, frozen = false }) =>
    define(name, tensor, { parameter, frozen }));

  const nodes = (plan.nodes ?? []).map((planned, i) => {
    const { node: call, strategy, role, backward_of: backwardOf } = planned;
    const node = {
      index: i,
      op: call.op,
      attrs: call.attrs ?? {},
      scope: plan.nodes[backwardOf]?.node.scope ?? call.scope,
      backwardOf,
      role,
      scratchBytes: Number(planned.scratch_bytes ?? 0),
      cost: readCost(strategy.cost),
      obligations: (strategy.obligations ?? []).map(({ kind, mesh_dims: meshDims = [], cost }) =>
        ({ kind, mesh, meshDims, cost: readCost(cost) })),
    };
    node.operands = (call.inputs ?? []).flatMap((name, i) => name === ""
      ? [] : readMove(values.get(name), strategy.inputs[i], strategy.reshards[i], node));
    for (const operand of node.operands) operand.value.reads.push(operand);
    node.results = (strategy.outputs ?? []).flatMap((spec, i) =>
      spec.absent ? [] : define(call.outputs?.[i] ?? "", spec, { producer: node }));
    return node;
  });

  const endings = (plan.outputs ?? []).map((output) => {
    const ending = readMove(values.get(output.name), output.tensor, output.reshard);
    ending.send = readCost(output.send);
    ending.value.endings.push(ending);
    if (output.gradient_of) {
      ending.value.gradientOf = values.get(output.gradient_of);
      ending.value.gradientOf.gradient = ending.value;
    }
    return ending;
  });

  const { traffic = [], time = {}, memory, replays = [] } = plan.summary ?? {};
  const { section_groups: groups = [], input_groups: inputGroups = [] } = plan.summary ?? {};
  return {
    mesh,
    microbatches,
    values,
    named,
    inputs,
    nodes,
    endings,
    replays: replays.map(({ op, count, cost }) => ({ op, count, cost: readCost(cost) })),
    zeroLevels: inputGroups.filter((group) => group.zero_level !== undefined)
      .map(({ names, count, input = 0, zero_level: level }) =>
        ({ names, count, level, input: inputs[input] })),
    moves: [...nodes.flatMap((node) => node.operands), ...endings].filter(isCollective),
    groups: readGroups(groups, inputs, nodes),
    traffic: traffic.map(({ kind, op, mesh_dims: meshDims = [], cost }) =>
      ({ kind: collectiveName(kind, op), meshDims, cost: readCost(cost) })),
    time,
    memory, // A plan that was saved by release 0.1 has none.
    memoryCurve: plan.summary?.memory_curve ?? [],
    cost: readCost(plan.cost),
    peakBytes: Number(plan.peak_memory_bytes ?? 0),
  };
}

/** Also gives each row its `section`, and says whether it is `unusual` for its family. */
function readGroups(stated, inputs, nodes) {
  const pick = (rows, indices = []) => indices.map((index) => rows[index]);
  const readSection = (group, given) => {
    const { name = "", first_node: first = 0, node_count: count = 0 } = given;
    const section = {
      group, name, first, cost: readCost(given.cost),
      inputs: pick(inputs, given.inputs), forward: nodes.slice(first, first + count), backward: [],
    };
    for (const row of rowsOf(section)) row.section = section;
    for (const input of pick(inputs, given.unusual_inputs)) input.unusual = true;
    for (const node of pick(nodes, given.unusual_nodes)) node.unusual = true;
    return section;
  };
  const groups = stated.map(({ name, family, cost, usual_group: usual, sections }) => {
    const title = name || (sections[0].node_count ? "Other ops" : "Inputs");
    const group = { title, family, usual, cost: readCost(cost) };
    return Object.assign(group, { sections: sections.map((given) => readSection(group, given)) });
  });
  for (const node of nodes.filter(isBackward)) {
    node.section = nodes[node.backwardOf].section;
    node.section.backward.push(node);
  }
  const layers = groups.flatMap((group) => group.sections).filter(isLayer);
  for (const family of groupBy(layers.sort((a, b) => a.first - b.first), (s) => s.group.family)) {
    family.forEach((layer, ordinal) => Object.assign(layer, { ordinal, among: family.length }));
  }
  return groups;
}

/** `reader` is the node that needs the value, and undefined for an output. */
function readMove(value, spec, reshard = {}, reader = undefined) {
  const { mesh } = value.tensor;
  return {
    value,
    reader,
    tensor: mesh.tensor(spec),
    reused: reshard.reused ?? false,
    shapeOnly: reshard.shape_only ?? false,
    once: reshard.once ?? false,
    overlapped: reshard.overlapped ?? false,
    cost: readCost(reshard.cost),
    steps: (reshard.steps ?? []).map((step) => ({
      kind: collectiveName(step.kind),
      mesh,
      meshDims: step.mesh_dims ?? [],
      tensor: mesh.tensor({ ...spec, dist_attr: step.result }),
      cost: readCost(step.cost),
    })),
  };
}

function readCost(cost = {}) {
  return {
    seconds: cost.seconds ?? 0,
    compute: cost.compute_seconds ?? 0,
    communication: cost.communication_seconds ?? 0,
    hidden: cost.hidden_seconds ?? 0,
    idle: cost.idle_seconds ?? 0,
    bytes: cost.bytes_sent ?? 0,
    calls: cost.collectives ?? 0,
  };
}

/** The sum of the items' costs. */
function totalCost(items) {
  const total = readCost();
  for (const part of Object.keys(total)) total[part] = sum(items.map(({ cost }) => cost[part]));
  return total;
}

const isBackward = (node) => node.backwardOf !== undefined;
const isLayer = (section) => section.group.family !== undefined;
const isCollective = ({ cost }) => cost.calls > 0;
const endingsOf = (node) => node.results.flatMap((result) => result.endings);
const rowsOf = ({ inputs, forward, backward }) => [...inputs, ...forward, ...backward];
const collectiveName = (kind, op) =>
  (op ? `inside ${op}` : kind.toLowerCase().replaceAll("_", "-"));

/** A value's name, without that of the layer if it starts with it. */
function nameWithin(section, { name }) {
  const prefix = section && isLayer(section) && `${section.name}.`;
  return prefix && name.startsWith(prefix) && name !== prefix ? name.slice(prefix.length) : name;
}

/** The collectives that a kernel runs itself, in the form of a move's steps. */
function kernelCollectives(node) {
  return node.obligations.filter(isCollective)
    .map((owed) => ({ ...owed, kind: collectiveName(undefined, node.op) }));
}

/** The placements in which kernels read a value. */
function placementsRead(value) {
  return distinct(value.reads.filter((read) => !read.shapeOnly).map((read) => read.tensor));
}
