// Scalar curves, with smoothing, a log switch, robust axes and statistics.

const FEW_POINTS = 30; // up to this many get a dot each, and no smoothing
const NOISELESS = /^(lr|epoch|loss_scale|step_skipped|\w+_non_finite)($|[/-])/; // never smoothed

const seriesColour = (index) => `series-${index % 8}`;

/** An exponential moving average without its start-up bias. Gaps stay gaps. */
function smooth(values, weight) {
  let sum = 0,
    total = 0;
  return values.map((value) => {
    if (!Number.isFinite(value)) return NaN;
    sum = weight * sum + (1 - weight) * value;
    total = weight * total + (1 - weight);
    return sum / total;
  });
}

function curveControls(settings, root) {
  const set = (name) => (value) => {
    settings[name] = value;
    redraw(root());
  };
  return [
    el("label", {}, "Smoothing", slider(99, settings.smoothing, set("smoothing"))),
    checkbox("Log", settings.log, set("log")),
    checkbox("Ignore outliers", settings.robust, set("robust")),
  ];
}

const formatOf = (chart) => (chart.section === "memory" ? formatBytes : formatNumber);

function curvePlot(chart, settings, height) {
  const format = formatOf(chart);
  const log = settings.log && chart.curves.some((curve) => curve.max > 0);
  const place = (value) => (log ? Math.log10(value) : value);
  const lines = chart.curves.map((curve, index) => {
    const y = Array.from(numbers(curve.y));
    const trend = curve.trend && numbers(curve.trend);
    // One huge spike would hold the average off the chart for hundreds of points.
    const [low, high] = curveRange(y, settings.robust && !log);
    const tame = (value, i) =>
      Number.isFinite(value) ? clamp(trend?.[i] ?? value, low, high) : NaN;
    const smoothed =
      settings.smoothing > 0 &&
      y.length > FEW_POINTS &&
      !NOISELESS.test(curve.tag) &&
      smooth(y.map(tame).map(place), settings.smoothing / 100);
    const colour = themeColour(seriesColour(index));
    return { tag: curve.tag, x: Array.from(numbers(curve.x)), y, smoothed, colour };
  });
  const rangeBetween = (from, to) => {
    const own = lines.flatMap(({ x, y }) => {
      const seen = y.filter((_, i) => x[i] >= from && x[i] <= to).map(place);
      const sorted = sortedFinite(seen);
      if (!(sorted[0] < sorted.at(-1))) return [sorted[0]];
      return from <= x[0] ? curveRange(seen, settings.robust) : rangeOf(sorted, settings.robust);
    });
    return rangeOf(sortedFinite(own), false);
  };
  const scale = unitScale(...rangeBetween(-Infinity, Infinity), {
    log,
    format,
    count: Math.round(height / 30),
  });
  const toUnit = (value) => (Number.isFinite(place(value)) ? scale.toUnit(place(value)) : null);

  const tables = [],
    series = [{}];
  for (const { x, y, smoothed, colour } of lines) {
    const points = { show: x.length <= FEW_POINTS, size: 5, fill: colour };
    tables.push([x, y.map(toUnit)]);
    series.push({ stroke: colour, width: smoothed ? 1 : 1.5, alpha: smoothed ? 0.3 : 1, points });
    if (!smoothed) continue;
    tables.push([
      x,
      smoothed.map((value) => (Number.isFinite(value) ? scale.toUnit(value) : null)),
    ]);
    series.push({ stroke: colour, width: 1.75, points });
  }
  const yRange = (u) => {
    const visible = u.series[0].idxs.map((index) => u.data[0][index]);
    const [low, high] = rangeBetween(...visible).map(scale.toUnit);
    return low < high ? [low - (high - low) * 0.05, high + (high - low) * 0.05] : [0, 1];
  };
  const describe = (at) =>
    lines.map(({ tag, x, y }) => {
      const i = nearest(x, at);
      return `${tag}: ${format(y[i], 6)} at ${chart.axis} ${formatCount(x[i])}`;
    });
  const options = {
    series,
    padding: [8, 26, 0, 0],
    cursor: { y: false, points: { show: false } },
    scales: {
      x: { time: false, range: (u, low, high) => (low < high ? [low, high] : [low - 1, low + 1]) },
      y: { range: yRange },
    },
    axes: [stepAxis(chart.axis), axis({ ...scale.axis, size: scale.size })],
    hooks: { init: [hover(describe)], draw: [(u) => markUnseen(u, lines, toUnit)] },
  };
  return [options, uPlot.join(tables)];
}

/** A red line at each non-finite step, and an arrowhead for each point beyond the axis. */
function markUnseen(u, lines, toUnit) {
  const { ctx, bbox, scales } = u,
    dot = uPlot.pxRatio,
    red = themeColour("bad");
  ctx.save();
  for (const { x, y, colour } of lines) {
    y.forEach((value, i) => {
      if (x[i] < scales.x.min || x[i] > scales.x.max) return;
      const left = u.valToPos(x[i], "x", true),
        unit = toUnit(value);
      if (!Number.isFinite(value)) {
        ctx.fillStyle = red;
        ctx.fillRect(left - dot, bbox.top, 2 * dot, 7 * dot);
        ctx.globalAlpha = 0.25;
        ctx.fillRect(left - dot / 2, bbox.top, dot, bbox.height);
        ctx.globalAlpha = 1;
      } else if (unit === null || unit < scales.y.min || unit > scales.y.max) {
        const above = unit !== null && unit > scales.y.max;
        const tip = above ? bbox.top : bbox.top + bbox.height,
          base = tip + (above ? 7 : -7) * dot;
        ctx.fillStyle = colour;
        ctx.fill(new Path2D(`M${left} ${tip}L${left - 4 * dot} ${base}H${left + 4 * dot}Z`));
      }
    });
  }
  ctx.restore();
}

function statisticsTable(chart) {
  const format = formatOf(chart),
    names = ["min", "max", "median", "mean"];
  const rows = chart.curves.map((curve, index) => {
    const key = el("span.key");
    key.style.background = `var(--${seriesColour(index)})`;
    const name = (chart.curves.length > 1 || curve.tag !== chart.title) && [key, curve.tag.replace(/^(memory\w*|erf)\//, "")];
    const values = [numbers(curve.y).at(-1), ...names.map((field) => curve[field])];
    const title = `${curve.tag}: ${formatCount(curve.count)} values`;
    return el(
      "tr",
      {},
      el("th", { title }, name),
      values.map((value) => el("td", {}, format(value, 3))),
    );
  });
  const head = el(
    "tr",
    {},
    el("th"),
    ["last", ...names].map((name) => el("td.muted", {}, name)),
  );
  const broken = chart.curves
    .filter((curve) => curve.non_finite)
    .map((curve) => {
      const whose = chart.curves.length > 1 ? ` in ${curve.tag}` : "";
      return el("p.caption.bad", {}, `${formatCount(curve.non_finite)} non-finite${whose}`);
    });
  return [el("table.statistics", {}, head, rows), broken];
}

function curveCard(chart, settings, height = 180, title = chart.title) {
  const plot = plotView(height, () => curvePlot(chart, settings, height));
  return card(title, plot, statisticsTable(chart));
}

/** Controls and a grid of charts. With `hidden` charts, a search box finds those too. */
function curvePanel(charts, settings, hidden = null) {
  const grid = el(".grid");
  const show = (found) => {
    fillInPages(grid, found, 12, (chart) => curveCard(chart, settings));
    redraw(grid);
  };
  const search =
    hidden &&
    searchBox("Search all scalars", (matches) => {
      const found = [...charts, ...hidden].filter((chart) =>
        chart.curves.some((c) => matches(c.tag)),
      );
      show(search.value ? found : charts);
    });
  fillInPages(grid, charts, 12, (chart) => curveCard(chart, settings));
  return [
    el(
      ".controls",
      {},
      search,
      curveControls(settings, () => grid),
    ),
    grid,
  ];
}
