// Builds elements. A string always becomes a text node: nothing here parses markup.

const PAGE_SIZE = 100;

/**
 * An element, from "tag.class.class", then any attributes, then children in nested arrays.
 * A function among the attributes listens for the event of that name. False children are skipped.
 */
function el(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  return fill(document.createElement(tag), classes, children);
}

function svg(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const { namespaceURI } = document.getElementById("patterns");
  return fill(document.createElementNS(namespaceURI, tag), classes, children);
}

function fill(element, classes, children) {
  if (classes.length > 0) element.classList.add(...classes);
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else if (name === "style") element.style.cssText = value; // The policy forbids the attribute.
    else if (value !== false) element.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity)) if (child) element.append(child);
  return element;
}

/** `list` with about `firstCount` items, and a button that adds a page of the others. */
function paged(list, items, view, firstCount) {
  let shown = 0;
  const more = el("button.more", {
    click() {
      const last = list.lastElementChild;
      show(PAGE_SIZE);
      last.nextElementSibling.querySelector("button, summary")?.focus();
    },
  });
  function show(count) {
    const page = items.slice(shown, shown + count);
    list.append(...page.map((item, i) => view(item, shown + i)));
    shown += page.length;
    const left = items.length - shown;
    more.hidden = left === 0;
    more.textContent = left > PAGE_SIZE
      ? `Show ${PAGE_SIZE} more of ${formatCount(left)}` : `Show ${left} more`;
  }
  show(items.length < 1.5 * firstCount ? items.length : firstCount);
  return [list, more];
}

/** Column headings are [text, class], and their cells get the same class. */
function tableHead(columns) {
  return el("thead", el("tr", columns.map(([text, kind]) => el(`th.${kind}`, text))));
}

function pagedTable(kind, columns, items, cells, firstCount) {
  const row = (item) => el("tr", cells(item).map((cell, i) => el(`td.${columns[i][1]}`, cell)));
  const [body, more] = paged(el("tbody"), items, row, firstCount);
  return [el(`table.rows.${kind}`, tableHead(columns), body), more];
}

/** A disclosure whose content is made when it is first opened. */
function disclosure(kind, summary, content, open) {
  const details = el(`details.${kind}`, { open }, el("summary", summary));
  const show = () => details.append(el("div.content", content()));
  if (open) show();
  else details.addEventListener("toggle", show, { once: true });
  return details;
}

/** A bar of [class, amount] parts, full at `whole`. */
function bar(parts, whole) {
  return el("span.bar", { "aria-hidden": true }, parts.map(([kind, amount]) =>
    amount > 0 && el(`span.${kind}`, { style: `width: ${(100 * amount) / whole}%` })));
}

function costBar(cost, wholeSeconds) {
  const exposed = cost.communication - cost.hidden;
  return bar([["compute", cost.compute], ["communication", exposed], ["idle", cost.idle]],
    wholeSeconds);
}

/** A user's name for something, which wraps at its dots. A very long one loses its middle. */
function nameView(name) {
  const shown = name.length > 160 ? `${name.slice(0, 100)}…${name.slice(-50)}` : name;
  return el("bdi.name", shown.split(/(?<=\.)|(?=@)/).map((part, i) => [i > 0 && el("wbr"), part]));
}

// Rounded for people, and exact in the attribute.
const secondsView = (value) => el("data", { value }, formatSeconds(value));
const bytesView = (value) => el("data", { value }, formatBytes(value));
const shareView = (value) => el("data", { value }, formatShare(value, 1));
const countView = (value) => el("data", { value }, formatCount(value));

function separated(items, separator) {
  return items.filter(Boolean).flatMap((item, i) => (i > 0 ? [separator, item] : [item]));
}
