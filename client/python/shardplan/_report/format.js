// Numbers as text, rounded as the command line rounds them.

/** Three digits of `value`, in the first of `units` that allows it. Each is 1000 of the last. */
function formatScaled(value, units, { wholeBelow = 0 } = {}) {
  let unit = 0;
  while (unit + 1 < units.length && value / 1000 ** unit >= 999.5) unit++;
  const number = value / 1000 ** unit;
  const whole = number >= 99.95 || (value < wholeBelow && Number.isInteger(value));
  return `${number.toFixed(whole ? 0 : number >= 9.995 ? 1 : 2)}${units[unit]}`;
}

function formatSeconds(seconds) {
  return seconds === 0 ? "0 s" : formatScaled(seconds * 1e9, [" ns", " µs", " ms", " s"]);
}

function formatBytes(bytes) {
  return formatScaled(bytes, [" B", " kB", " MB", " GB", " TB"], { wholeBelow: 1000 });
}

function formatElements(count) {
  return formatScaled(count, ["", " thousand", " million", " billion", " trillion"],
    { wholeBelow: 1000 });
}

function formatCount(count) {
  return count.toLocaleString("en-US");
}

function formatShare(part, whole) {
  const percent = whole > 0 ? (100 * part) / whole : 0;
  return percent > 0 && percent < 0.1 ? "<0.1%" : `${percent.toFixed(1)}%`;
}

/** The gap is a promise, so all but the noise of summing doubles is rounded up. */
function formatGap(seconds, boundSeconds) {
  const gap = seconds > boundSeconds ? seconds / boundSeconds - 1 : 0;
  return `${(Math.max(0, Math.ceil(gap * 1e4 - 1e-4)) / 100).toFixed(2)}%`;
}

function counted(count, noun, plural = `${noun}s`) {
  return `${formatCount(count)} ${count === 1 ? noun : plural}`;
}

/** Strings of digits as ranges that include their ends: "0..7,9", or "0..30..2" with a step. */
function formatRanges(numerals) {
  const sorted = [...new Set(numerals)].sort((a, b) => a - b);
  const ranges = [];
  for (let first = 0; first < sorted.length; ) {
    const step = sorted[first + 1] - sorted[first];
    let last = first;
    while (step > 0 && sorted[last + 1] - sorted[last] === step) last++;
    // A shorter run is easier to read in full.
    if (last - first < (step === 1 ? 2 : 4)) last = first;
    ranges.push(last === first
      ? sorted[first] : `${sorted[first]}..${sorted[last]}${step > 1 ? `..${step}` : ""}`);
    first = last + 1;
  }
  return ranges.join(",");
}
