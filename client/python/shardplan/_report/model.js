// The model, a group of layers at a time, and its search box. Only what is open is on the page.

const FIRST_GROUPS = 40;
const FIRST_ROWS = 16;
const ROWS_WORTH_OPENING = 40;
const ROLES = { REPLAY: "recomputed", ACCUMULATE: "accumulates", GIVEN: "given" };

/** At most a few views, and how many are left out: an op may have thousands of operands. */
function firstFew(items, view, most = 8) {
  const rest = items.length - most;
  return [...items.slice(0, most).map(view),
    rest > 0 && el("span.muted", `and ${formatCount(rest)} more`)];
}

function unusualTag(row) {
  const title = "No row of the largest group of these layers is planned like this one";
  return row.unusual && el("span.tag", { title }, "differs");
}

/** For the nodes whose op does not tell what they do. */
function roleTag({ role }) {
  return role in ROLES && el("span.tag.quiet", ROLES[role]);
}

/** The steps that a row pays for, in order. */
function stepsOf(row) {
  const steps = (moves) => moves.flatMap((move) => move.steps);
  return row.op
    ? [...steps(row.operands), ...kernelCollectives(row), ...steps(endingsOf(row))]
    : steps(row.endings);
}

function inputsTable(inputs) {
  const columns = [["Name", "what"], ["Stored as", "where"], ["Used as", "how"],
    ["Per process", "number"]];
  return pagedTable("inputs", columns, inputs, (input) => {
    const read = placementsRead(input);
    const role = input.parameter ? input.frozen && "frozen"
      : input.isReceived ? "received" : isLayer(input.section) && "buffer";
    return [
      [valueLink(input), role && el("span.tag.quiet", role), unusualTag(input)],
      placementView(input.tensor),
      read.some((tensor) => tensor !== input.tensor)
        ? firstFew(read, (tensor) => placementView(tensor, { shape: false }))
        : el("span.muted", read.length > 0 ? "the same" : "not read"),
      bytesView(input.tensor.localBytes()),
    ];
  }, FIRST_ROWS);
}

function nodesTable(mesh, nodes) {
  const columns = [["Op and operands", "what"], ["Results", "where"], ["Reshards", "how"],
    ["Time", "number"]];
  const costs = new Map(nodes.map((node) => [node, totalCost([node, ...endingsOf(node)])]));
  const slowest = highest([...costs.values()], (cost) => cost.seconds);
  return pagedTable("nodes", columns, nodes, (node) => {
    const named = node.results.filter((result) => result.name);
    const results = named.length > 0 ? named : node.results;
    const operandName = ({ value }) => nameView(nameWithin(node.section, value));
    return [
      [el("b", nameView(node.op)), roleTag(node), unusualTag(node),
        el("small.operands", separated(firstFew(node.operands, operandName), ", "))],
      firstFew(results, (result) => el("span.result",
        placementView(result.tensor), valueLink(result, { within: node.section }))),
      firstFew(stepsOf(node), (step) => stepView(mesh, step)),
      [secondsView(costs.get(node).seconds), costBar(costs.get(node), slowest.seconds)],
    ];
  }, FIRST_ROWS);
}

/** The rows of one section that `matches` accepts. */
function sectionRows(mesh, section, matches) {
  const part = (title, rows, table, open) => {
    const found = matches ? rows.filter(matches) : rows;
    const summary = [title, " ", el("span.muted", formatCount(found.length))];
    return found.length > 0 &&
      disclosure("part", summary, () => table(found), open || Boolean(matches));
  };
  const nodes = (found) => nodesTable(mesh, found);
  return el("div",
    part(section.forward.length > 0 ? "Parameters" : "Tensors", section.inputs, inputsTable, true),
    part("Forward", section.forward, nodes, true),
    part("Backward", section.backward, nodes, false));
}

/** One member's rows, and the choice of whose names they bear. */
function groupRows(mesh, members, matches) {
  let rows = sectionRows(mesh, members[0], matches);
  if (members.length === 1) return rows;
  const change = ({ target }) =>
    rows.replaceWith((rows = sectionRows(mesh, members[target.selectedIndex], matches)));
  const options = members.map((member, i) =>
    el("option", isLayer(member) ? member.name.slice(member.group.family.length) : `${i + 1}`));
  return [
    el("label.member", `These ${formatCount(members.length)} are planned alike. ` +
      "Names and times below are those of number ", el("select", { change }, options)),
    rows,
  ];
}

/** Marks the members among all the layers of their family. */
function layerStrip(members) {
  const size = members[0].among;
  const width = size > 64 ? 1 : 0.7;
  const ticks = (ordinals) => ordinals.map((at) => `M${at} 0h${width}v1h-${width}z`).join("");
  return svg("svg.strip",
    { viewBox: `0 0 ${size} 1`, preserveAspectRatio: "none", "aria-hidden": true,
      style: `max-width: ${6 * size}px` },
    svg("path", { d: size > 64 ? `M0 0h${size}v1H0z` : ticks(range(size)) }),
    svg("path.members", { d: ticks(members.map((member) => member.ordinal)) }));
}

/** Why a section is not in the largest group of its family. */
function differenceView(section, usual) {
  const rows = rowsOf(section);
  const unusual = rows.filter((row) => row.unusual).length;
  const fewer = rowsOf(usual.sections[0]).length - rows.length;
  const words = unusual > 0 ? `${formatCount(unusual)} of ${counted(rows.length, "row")} unlike`
    : fewer !== 0 && `${counted(Math.abs(fewer), "row")} ${fewer > 0 ? "fewer" : "more"} than`;
  return words && [`${words} `, nameView(usual.title)];
}

/** A search may leave only some `members` of a group. If that is one layer, it is the heading. */
function groupView(plan, members, matches, open) {
  const [first] = members;
  const { usual } = first.group;
  const { title, sections, cost } = members.length === 1 && isLayer(first)
    ? { title: first.name, sections: members, cost: first.cost } : first.group;
  const ops = first.forward.length + first.backward.length;
  const about = separated([
    ops > 0 ? counted(ops, "op") : counted(first.inputs.length, "tensor"),
    sections.length > 1 && `${formatSeconds(first.cost.seconds)} each`,
    usual !== undefined && differenceView(first, plan.groups[usual]),
    members.length < sections.length && `matches in ${formatCount(members.length)} of them`,
  ], " · ");
  const summary = [
    el("span.title", el("h3", nameView(title)),
      sections.length > 1 && el("span.tag.count", `× ${formatCount(sections.length)}`),
      el("small", about)),
    el("span.layers", first.among > 1 && layerStrip(members)),
    cost.seconds > 0 &&
      el("span.gauge", costBar(cost, plan.cost.seconds), el("span", secondsView(cost.seconds))),
  ];
  return disclosure("group.card", summary, () => groupRows(plan.mesh, members, matches), open);
}

/** All that a search can find in a row, in lower case. */
function searchText(row) {
  const values = row.op ? row.results : [row];
  const placement = ({ tensor }) =>
    `${tensor.shape.join("x")} ${tensor.dtype} ${tensor.cutsText} ${tensor.partialsText}`;
  row.searchText ??= [
    row.op ?? "",
    ROLES[row.role] ?? "",
    row.scope ? `${row.scope}.` : "", // So that "layers.3." finds that layer's own ops too.
    ...[...values, ...(row.operands ?? []).map((read) => read.value)].map(({ name }) => name),
    ...values.map((value) => (value.tensor.searchText ??= placement(value))),
    ...stepsOf(row).map(({ kind }) => `${kind} ${kind.replaceAll("-", "_")}`),
  ].join(" ").toLowerCase();
  return row.searchText;
}

/** The groups, less the members that lack a row with every word of `query`. */
function search(groups, query) {
  const words = query.toLowerCase().replace(/(?<=\d)×/g, "x").split(/\s+/).filter(Boolean);
  if (words.length === 0) return { groups };
  const matches = (row) => words.every((word) => searchText(row).includes(word));
  const found = new Set(groups.flat().flatMap(rowsOf).filter(matches));
  const sections = new Set([...found].map((row) => row.section));
  return {
    groups: groups.map((members) => members.filter((member) => sections.has(member)))
      .filter((members) => members.length > 0),
    matches: (row) => found.has(row),
    count: found.size,
  };
}

function modelView(plan) {
  const allGroups = plan.groups.map((group) => group.sections);
  if (allGroups.length === 0) {
    return sectionView("model", "Model", "", el("p.card.empty", "The graph is empty."));
  }
  const largest = highest(allGroups, (members) => members.length * rowsOf(members[0]).length);
  const isSmall = plan.inputs.length + plan.nodes.length <= ROWS_WORTH_OPENING;
  const status = el("span.muted", { role: "status" });
  const results = el("div");
  const show = () => {
    const { groups, matches, count } = search(allGroups, box.value);
    let rowsFound = 0;
    const view = (members, i) => {
      if (!matches) return groupView(plan, members, matches, isSmall || members === largest);
      rowsFound += rowsOf(members[0]).filter(matches).length;
      return groupView(plan, members, matches, i === 0 || rowsFound <= ROWS_WORTH_OPENING);
    };
    status.textContent = matches ? counted(count, "match", "matches") : "";
    results.replaceChildren(...(groups.length > 0
      ? paged(el("div.groups"), groups, view, FIRST_GROUPS)
      : [el("p.card.empty", "No tensor, op or collective has all of these words.")]));
  };
  const box = el("input", {
    type: "search", placeholder: "Search tensors, ops, collectives  ( / )", input: show,
    "aria-label": "Search the model", "aria-keyshortcuts": "/", spellcheck: "false",
  });
  show();
  return sectionView("model", "Model", el("span.search", status, box), legendView(plan.mesh),
    plan.microbatches > 1 && el("p.note.lead", "An op's time is for one microbatch, and a " +
      `layer's for all ${formatCount(plan.microbatches)}.`),
    results);
}

function goToSearch(event) {
  if (event.key !== "/" || event.target.closest("input, dialog")) return;
  event.preventDefault();
  document.querySelector("[type=search]")?.focus();
}
