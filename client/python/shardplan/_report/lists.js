// Small tools for arrays.

function range(count) {
  return Array.from({ length: count }, (_, i) => i);
}

function sum(numbers) {
  return numbers.reduce((a, b) => a + b, 0);
}

function product(numbers) {
  return numbers.reduce((a, b) => a * b, 1);
}

function distinct(items) {
  return [...new Set(items)];
}

/** The items that share a key, in the order of their first. */
function groupBy(items, key) {
  const groups = new Map();
  for (const item of items) cached(groups, key(item), () => []).push(item);
  return [...groups.values()];
}

/** The first item of the highest score, or undefined. */
function highest(items, score) {
  return items.reduce((best, item) => (score(item) > score(best) ? item : best), items[0]);
}

function cached(map, key, make) {
  if (!map.has(key)) map.set(key, make());
  return map.get(key);
}
