// Reads a PlanGraphResponse from Protobuf's JSON, which leaves out what is zero or empty and
// writes 64-bit integers as strings, into linked objects:
//
//   value  a named tensor: its `tensor` as stored or produced, its `producer`, the operands that
//          are its `reads`, and the `endings` that bring it to an output's placement
//   move   a value on its way to the placement `tensor`, by `steps`. An operand is a move too
//   node   a kernel, with its `operands` and `results`

function readPlan({ process_mesh, memory_budget_bytes, plan }) {
  const mesh = new Mesh(process_mesh);
  const values = new Map();
  const define = (name, spec, details) => {
    const value = { name, tensor: mesh.tensor(spec), reads: [], endings: [], ...details };
    values.set(name, value);
    return value;
  };

  const inputs = (plan.inputs ?? []).map(({ name, tensor, parameter = false, frozen = false }) =>
    define(name, tensor, { parameter, frozen }));

  const nodes = (plan.nodes ?? []).map(({ node: call, strategy, backward_of: backwardOf }) => {
    const node = {
      op: call.op,
      attrs: call.attrs ?? {},
      backwardOf,
      cost: readCost(strategy.cost),
      obligations: (strategy.obligations ?? []).map(({ kind, mesh_dims: meshDims = [], cost }) =>
        ({ kind, meshDims, cost: readCost(cost) })),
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
    ending.value.endings.push(ending);
    if (output.gradient_of) {
      ending.value.gradientOf = values.get(output.gradient_of);
      ending.value.gradientOf.gradient = ending.value;
    }
    return ending;
  });

  return {
    mesh,
    inputs,
    nodes,
    moves: [...nodes.flatMap((node) => node.operands), ...endings].filter(hasSteps),
    training: nodes.some(isBackward),
    cost: readCost(plan.cost),
    boundSeconds: plan.lower_bound_seconds,
    peakBytes: Number(plan.peak_memory_bytes ?? 0),
    budgetBytes: Number(memory_budget_bytes),
    fingerprint: plan.fingerprint ?? "",
  };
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
    cost: readCost(reshard.cost),
    steps: (reshard.steps ?? []).map((step) => ({
      kind: step.kind.toLowerCase().replaceAll("_", "-"),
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
const hasSteps = (move) => move.steps.length > 0;
const isCollective = ({ cost }) => cost.calls > 0;
const endingsOf = (node) => node.results.flatMap((result) => result.endings);

/** The collectives that a kernel runs itself, in the form of a move's steps. */
function kernelCollectives(node) {
  return node.obligations.filter(isCollective)
    .map(({ meshDims, cost }) => ({ kind: `inside ${node.op}`, meshDims, cost }));
}

/** The placements in which kernels read a value. */
function placementsRead(value) {
  return distinct(value.reads.filter((read) => !read.shapeOnly).map((read) => read.tensor));
}
