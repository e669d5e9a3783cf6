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
