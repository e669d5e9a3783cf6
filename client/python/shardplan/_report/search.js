// Finds the rows of a plan that a query means. docs/guides/report.md states the rules.

const COLLECTIVE =
  /^(all[-_]?)?(gather|reduce)$|^(reduce[-_]?)?scatter$|^all[-_]?to[-_]?all$|^permute$/;

const escaped = (text) => text.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&");

/** A row's own names, in lower case. */
function namesOf(row) {
  row.names ??= (row.op ? row.results : [row]).map(({ name }) => name).join(" ").toLowerCase();
  return row.names;
}

/** All else that a row shows, and where it lies. */
function textOf(row) {
  const placement = ({ tensor }) => (tensor.searchText ??=
    `${tensor.shape.join("x")} ${tensor.dtype} ${tensor.cutsText} ${tensor.partialsText}`);
  row.text ??= [
    row.op ?? "",
    ROLES[row.role] ?? "",
    row.scope ? `${row.scope}.` : "",
    ...(row.operands ?? []).map((read) => read.value.name),
    ...(row.op ? row.results : [row]).map(placement),
    ...stepsOf(row).map((step) => `${stepText(step)} ${step.kind.replaceAll("-", "_")}`),
  ].join(" ").toLowerCase();
  return row.text;
}

/** A number matches only a whole number, and a word of one or two letters only a word's start. */
function wordPattern(word) {
  const start = /^\d/.test(word) ? "(?<!\\d)" : /^[a-z]{1,2}$/.test(word) ? "(?<![a-z])" : "";
  return new RegExp(start + escaped(word) + (/\d$/.test(word) ? "(?!\\d)" : ""));
}

/** The layers whose names end as `stem` and `number` do, as "layers.03" does for "layer" and 3. */
function layersNamed(layers, stem, number) {
  const letters = escaped(stem.replace(/[._]$/, ""));
  const pattern = new RegExp(`(?<![a-z])${letters}s?[._]?(?<!\\d)0*${Number(number)}$`, "i");
  return new Set(layers.filter(({ name }) => pattern.test(name)));
}

/** A word that starts with a layer's name looks at that layer, and elsewhere only at names. */
function wordTest(word, layers) {
  const pattern = wordPattern(word);
  const inNames = (row) => pattern.test(namesOf(row));
  const anywhere = (row) => inNames(row) || pattern.test(textOf(row));
  for (const { 0: number, index } of word.matchAll(/\d+/g)) {
    const named = index > 0 && layersNamed(layers, word.slice(0, index), number);
    if (!named.size) continue;
    return /^\.?$/.test(word.slice(index + number.length))
      ? (row) => named.has(row.section) || (!row.op && inNames(row))
      : (row) => (named.has(row.section) ? anywhere : inNames)(row);
  }
  return anywhere;
}

/** The mesh dims that a word such as "dp" or "dp,tp" lists, if that is all it does. */
function meshDimsNamed(mesh, word) {
  const labels = mesh.labels.map((label) => label.toLowerCase());
  const dims = (labels.includes(word) ? [word] : word.split(/[,+]/)).map((x) => labels.indexOf(x));
  return dims.includes(-1) ? undefined : dims;
}

/** What a row must pass for `query`. `layers` are those of all the stages. */
function readQuery(query, mesh, layers) {
  const words = query.toLowerCase().replace(/(?<=\d)×/g, "x").split(/\s+/).filter(Boolean);
  const hasCollective = words.some((word) => COLLECTIVE.test(word));
  const tests = [];
  const wanted = []; // Each is a kind of step, and the mesh dims that follow it in the query.
  const leadingDims = [];
  for (let i = 0; i < words.length; i++) {
    const [word, next] = [words[i], words[i + 1]];
    const dims = hasCollective && meshDimsNamed(mesh, word);
    let named = /^\d+$/.test(next) && layersNamed(layers, word, next);
    if (named.size === 0 && /^layers?$/.test(word)) named = layersNamed(layers, "", next);
    if (named.size > 0) {
      tests.push((row) => named.has(row.section));
      i++;
    } else if (dims) {
      (wanted.at(-1)?.dims ?? leadingDims).push(...dims);
    } else if (COLLECTIVE.test(word)) {
      wanted.push({ word, dims: leadingDims.splice(0) });
    } else {
      tests.push(wordTest(word, layers));
    }
  }
  for (const { word, dims } of wanted) {
    const bare = (kind) => kind.replace(/[-_]/g, "");
    const inSteps = (row) => stepsOf(row).some((step) =>
      bare(step.kind).includes(bare(word)) && dims.every((dim) => step.meshDims.includes(dim)));
    // Alone, a word such as "gather" may also be an op's or a tensor's name.
    const inText = wordTest(word, layers);
    tests.push(dims.length > 0 ? inSteps : (row) => inSteps(row) || inText(row));
  }
  return tests;
}

/** For each plan, the set of its rows that match. Undefined for a query without words. */
function search(plans, query) {
  const sectionsOf = (plan) => plan.groups.flatMap((group) => group.sections);
  const tests = readQuery(query, plans[0].mesh, plans.flatMap(sectionsOf).filter(isLayer));
  if (tests.length === 0) return undefined;
  return new Map(plans.map((plan) => [plan,
    new Set(sectionsOf(plan).flatMap(rowsOf).filter((row) => tests.every((test) => test(row))))]));
}
