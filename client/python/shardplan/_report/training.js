// What a training step does to save memory: ZeRO, and recomputation.

const ZERO_LEVELS = [
  "never gathered",
  "gathered once a step",
  "gathered once, and reduced by each microbatch",
  "gathered by each microbatch",
];

function zeroView({ zeroLevels }) {
  const cells = ({ names, count, level, input }) => [
    nameView(names),
    placementView(input.tensor),
    [el("b", `ZeRO-${level}`), el("small", ZERO_LEVELS[level])],
    countView(count),
  ];
  const columns = [["Parameters", "what"], ["Stored as", "where"], ["Level", "how"],
    ["Count", "number"]];
  return zeroLevels.length > 0 && sectionView("zero", "ZeRO levels", "",
    el("div.card", pagedTable("levels", columns, zeroLevels, cells, FIRST_ROWS)));
}

function replaysView({ replays }) {
  const cells = ({ op, count, cost }) =>
    [nameView(op), countView(count), secondsView(cost.seconds)];
  const columns = [["Op", "what"], ["Count", "number"], ["Time", "number"]];
  return replays.length > 0 && sectionView("replays", "Recomputed ops", "",
    el("div.card", pagedTable("replays", columns, replays, cells, FIRST_ROWS)));
}
