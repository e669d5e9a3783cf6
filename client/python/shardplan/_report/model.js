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

function nodesTable(nodes) {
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
      firstFew(stepsOf(node), stepView),
      [secondsView(costs.get(node).seconds), costBar(costs.get(node), slowest.seconds)],
    ];
  }, FIRST_ROWS);
}

/** The rows of one section that `matches` accepts. */
function sectionRows(section, matches) {
  const part = (title, rows, table, open) => {
    const found = matches ? rows.filter(matches) : rows;
    const summary = [title, " ", el("span.muted", formatCount(found.length))];
    return found.length > 0 &&
      disclosure("part", summary, () => table(found), open || Boolean(matches));
  };
  return el("div",
    part(section.forward.length > 0 ? "Parameters" : "Tensors", section.inputs, inputsTable, true),
    part("Forward", section.forward, nodesTable, true),
    part("Backward", section.backward, nodesTable, false));
}

/** One member's rows, and the choice of whose names they bear. */
function groupRows(members, matches) {
  let rows = sectionRows(members[0], matches);
  if (members.length === 1) return rows;
  const change = ({ target }) =>
    rows.replaceWith((rows = sectionRows(members[target.selectedIndex], matches)));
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
  return disclosure("group.card", summary, () => groupRows(members, matches), open);
}

/** Leads to the stages but this one in which a search `found` rows. */
function elsewhereView(plan, found) {
  const others = [...found].filter(([other, rows]) => other !== plan && rows.size > 0);
  return others.length > 0 && el("p.note.lead", { id: "elsewhere" }, "Matches in other stages: ",
    others.map(([{ stage }, rows]) => el("button.link", {
      click() {
        go({ stage });
        document.getElementById("model").scrollIntoView();
      },
    }, `${formatCount(rows.size)} in stage ${stage}`)));
}

/** Gives the step its `showSearch`, since only one of its plans is on the page at a time. */
function modelView(step, plan) {
  const allGroups = plan.groups.map((group) => group.sections);
  if (allGroups.length === 0) {
    return sectionView("model", "Model", "", el("p.card.empty", "The graph is empty."));
  }
  const largest = highest(allGroups, (members) => members.length * rowsOf(members[0]).length);
  const isSmall = plan.inputs.length + plan.nodes.length <= ROWS_WORTH_OPENING;
  const status = el("span.muted", { role: "status" });
  const results = el("div");
  let shown;
  step.showSearch = (query) => {
    if (shown === query) return;
    shown = query;
    if (box.value !== query) box.value = query;
    const found = search(step.plans, query);
    const rows = found?.get(plan);
    const matches = rows && ((row) => rows.has(row));
    const sections = new Set([...rows ?? []].map((row) => row.section));
    const groups = allGroups
      .map((members) => (rows ? members.filter((member) => sections.has(member)) : members))
      .filter((members) => members.length > 0);
    let rowsFound = 0;
    const view = (members, i) => {
      if (!matches) return groupView(plan, members, matches, isSmall || members === largest);
      rowsFound += rowsOf(members[0]).filter(matches).length;
      return groupView(plan, members, matches, i === 0 || rowsFound <= ROWS_WORTH_OPENING);
    };
    status.textContent = rows ? counted(rows.size, "match", "matches") : "";
    results.replaceChildren(el("div", found && elsewhereView(plan, found), groups.length > 0
      ? paged(el("div.groups"), groups, view, FIRST_GROUPS)
      : el("p.card.empty", "No tensor, op or collective has all of these words.")));
  };
  const box = el("input", {
    type: "search", placeholder: "Search tensors, ops, collectives  ( / )",
    "aria-label": "Search the model", "aria-keyshortcuts": "/", spellcheck: "false",
    input() {
      go({ search: box.value || null }, { replace: true });
      // The box stays in view while the page scrolls, but the first results may not be.
      const { top } = section.getBoundingClientRect();
      if (top < 0 || top > innerHeight / 3) section.scrollIntoView();
    },
  });
  const section = sectionView("model", "Model", el("span.search", status, box),
    legendView(plan.mesh),
    plan.microbatches > 1 && el("p.note.lead", "An op's time is for one microbatch, and a " +
      `layer's for all ${formatCount(plan.microbatches)}.`),
    results);
  step.showSearch(address.get("search") ?? "");
  return section;
}

function goToSearch(event) {
  if (event.key !== "/" || event.target.closest("input, dialog")) return;
  event.preventDefault();
  document.querySelector("[type=search]")?.focus();
}
