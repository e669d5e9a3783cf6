// Finds a model's layers from its names, and folds those that are planned alike.
//
//   section  a run of forward nodes, with the weights that they read first and their backward nodes
//   layer    a section's name, such as "model.layers.3": a `prefix` and a `numeral`
//   group    the sections of one prefix that agree in every op, placement, reshard and cost

/** A number that is a whole part of a dotted path counts, and failing that the first one. */
function layerOf(name) {
  const found = /(?<=^|\.)\d{1,9}(?=\.|$)/.exec(name) ?? /\d{1,9}/.exec(name);
  if (found === null) return undefined;
  const prefix = name.slice(0, found.index);
  return { prefix, numeral: found[0], name: prefix + found[0] };
}

/** A value's name, without that of the section if it starts with it. */
function nameWithin(section, { name }) {
  const prefix = section?.layer && `${section.layer.name}.`;
  return prefix && name.startsWith(prefix) && name !== prefix ? name.slice(prefix.length) : name;
}

/** The inputs that no earlier node reads. */
function firstRead(node) {
  return node.operands.filter((read) => !read.value.producer && read.value.reads[0] === read)
    .map((read) => read.value);
}

/**
 * Splits the forward nodes into runs. A node lies in the layer that its result is named after, or
 * else in that of the parameter that it reads first. Other nodes are the `tail` of the run before.
 */
function findRuns(plan) {
  const parameters = plan.inputs.filter((input) => input.parameter);
  const layerNames = new Set(parameters.flatMap(({ name }) => layerOf(name)?.name ?? []));
  const runs = [];
  for (const node of plan.nodes.filter((node) => !isBackward(node))) {
    const named = node.results.find(({ name }) => layerNames.has(layerOf(name)?.name)) ??
      firstRead(node).find((input) => input.parameter);
    const layer = named && layerOf(named.name);
    if (runs.length === 0 || (named && layer?.name !== runs.at(-1).layer?.name)) {
      runs.push({ layer, forward: [], tail: 0 });
    }
    const run = runs.at(-1);
    run.forward.push(node);
    run.tail = named ? 0 : run.tail + 1;
  }
  return runs;
}

/** What follows the last of several layers, such as a loss, is no part of it. */
function trimLastLayers(runs) {
  const areSiblings = (a, b) => a?.layer && a.layer.prefix === b?.layer?.prefix;
  const trimmed = [];
  for (const [i, run] of runs.entries()) {
    const isLast = areSiblings(run, runs[i - 1]) && !areSiblings(run, runs[i + 1]);
    const excess = isLast ? run.tail - runs[i - 1].tail : 0;
    const rest = excess > 0 ? run.forward.splice(-excess) : [];
    trimmed.push(run);
    if (rest.length === 0) continue;
    if (runs[i + 1] && !runs[i + 1].layer) runs[i + 1].forward = rest.concat(runs[i + 1].forward);
    else trimmed.push({ forward: rest });
  }
  return trimmed;
}

/**
 * Gives every node and value its `section`, and every node its `position` there. Data, and
 * parameters that nothing reads, come first in a section without nodes.
 */
function findSections(plan) {
  const sections = trimLastLayers(findRuns(plan)).map(({ layer, forward }) => {
    const owns = (input) => input.parameter || (layer && layerOf(input.name)?.name === layer.name);
    return { layer, forward, inputs: forward.flatMap(firstRead).filter(owns), backward: [] };
  });
  for (const section of sections) {
    section.forward.forEach((node, position) => Object.assign(node, { section, position }));
    for (const input of section.inputs) input.section = section;
  }
  const rest = { inputs: plan.inputs.filter((input) => !input.section), forward: [], backward: [] };
  for (const input of rest.inputs) input.section = rest;
  for (const node of plan.nodes) {
    if (isBackward(node)) {
      const { section, position } = plan.nodes[node.backwardOf];
      Object.assign(node, { section, position });
      section.backward.push(node);
    }
    for (const result of node.results) result.section = node.section;
  }
  return rest.inputs.length > 0 ? [rest, ...sections] : sections;
}

function moveSignature({ value, tensor, reused, shapeOnly, steps, cost }) {
  const path = steps.map((step) => [step.kind, step.meshDims, step.tensor.id]);
  return [value.tensor.id, tensor.id, reused, shapeOnly, path, cost.seconds];
}

function valueSignature({ tensor, endings }) {
  return [tensor.id, endings.map(moveSignature)];
}

function inputSignature(input) {
  const { name, section, parameter, frozen } = input;
  const stem = name.replace(section.layer?.name ?? "", "");
  const read = placementsRead(input).map(({ id }) => id);
  return JSON.stringify([stem, parameter, frozen, valueSignature(input), read]);
}

function nodeSignature({ op, operands, results, obligations, cost }) {
  const owed = obligations.map(({ kind, meshDims }) => [kind, meshDims]);
  return JSON.stringify(
    [op, operands.map(moveSignature), results.map(valueSignature), owed, cost.seconds]);
}

/** The inputs and nodes of a section, which are its rows on the page. */
function rowsOf({ inputs, forward, backward }) {
  return [...inputs, ...forward, ...backward];
}

/** Gives each row a `signature`: a number that is equal for rows that are planned alike. */
function signRows({ inputs, nodes }) {
  const numbers = new Map();
  const numbered = (text) => cached(numbers, text, () => numbers.size);
  for (const input of inputs) input.signature = numbered(inputSignature(input));
  for (const node of nodes) node.signature = numbered(nodeSignature(node));
}

/** Every cost of the plan falls in exactly one section. */
function sectionCost({ inputs, forward, backward }) {
  const nodes = [...forward, ...backward];
  return totalCost([...nodes, ...nodes.flatMap(endingsOf), ...inputs.flatMap((i) => i.endings)]);
}

/**
 * The groups, in the model's order. The layers of one prefix are a `family`, in which each has an
 * `ordinal`, and whose `usual` group is its largest.
 */
function foldLayers(plan) {
  const sections = findSections(plan);
  signRows(plan);
  for (const section of sections) section.cost = sectionCost(section);
  const groups = groupBy(sections, (section) =>
    JSON.stringify([section.layer?.prefix, rowsOf(section).map((row) => row.signature)]));

  const prefixOf = (section) => section.layer?.prefix;
  for (const members of groupBy(sections.filter((section) => section.layer), prefixOf)) {
    const family = { size: members.length };
    members.forEach((section, ordinal) => Object.assign(section, { family, ordinal }));
  }
  for (const members of groups) {
    const { family } = members[0];
    if (family && members.length > (family.usual?.members.length ?? 1)) {
      family.usual = { members, signatures: new Set(rowsOf(members[0]).map((r) => r.signature)) };
    }
  }
  return groups;
}

/** Whether nothing in the usual layer of its family is planned like this row. */
function isUnusual(row) {
  return row.section.family?.usual?.signatures.has(row.signature) === false;
}

/** As in "layer{0..7,9}". Sections that are not layers go by their parameters or ops. */
function sectionsTitle(sections) {
  const [{ layer, inputs, forward }] = sections;
  if (layer) {
    const ranges = formatRanges(sections.map((section) => section.layer.numeral));
    return layer.prefix + (/^\d+$/.test(ranges) ? ranges : `{${ranges}}`);
  }
  if (forward.length === 0) return "Inputs";
  const owners = inputs.filter((input) => input.parameter)
    .map(({ name }) => name.replace(/(?<=.)\.[^.]*$/, ""));
  const module = /^[^.]+\.[^.]+/.exec(owners[0] ?? "")?.[0];
  if (module && owners.length > 1 && owners.every((name) => `${name}.`.startsWith(`${module}.`))) {
    return module;
  }
  const names = distinct(owners.length > 0 ? owners : forward.map((node) => node.op));
  return names.slice(0, 3).join(", ") + (names.length > 3 ? ", …" : "");
}
