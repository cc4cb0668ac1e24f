// The line chart of a card. uPlot draws the axes. A column of several points is drawn as the range that they span.

const AXIS = {
  stroke: "#5d6878",
  font: "11px system-ui",
  grid: { stroke: "#eceff3", width: 1 },
  ticks: { show: false },
};
const FAINT = 0.25; // Of what a later attempt has logged again.

// The loss of a run that converges would lie flat on the bottom of a linear axis.
function wantsLog({ summary, shares, comparison }) {
  const lows = Array.from(summary.from, (_, column) => summary.range(column, 1)[0]);
  const medians = comparison.lows.medians.filter((_, column) => !shares.warm[column]);
  return quantile(lows, 0.02) > 0 && quantile(medians, 0.25) < 0.02 * quantile(medians, 0.98);
}

function evenTicks(low, high) {
  const least = high / 6 - low / 6,
    power = 10 ** Math.floor(Math.log10(least));
  const step = [1, 2, 5, 10].find((n) => n * power >= least) * power,
    first = Math.ceil(low / step);
  return Array.from({ length: Math.floor(high / step) - first + 1 }, (_, i) => (first + i) * step);
}

function logTicks(low, high) {
  if (high - low < 1) return evenTicks(10 ** low, 10 ** high);
  const powers = high - low < 6 ? Array.from({ length: 8 }, (_, i) => Math.floor(low) + i) : evenTicks(low, high);
  const ticks = powers.flatMap((power) => (high - low < 2.5 ? [1, 2, 5] : [1]).map((n) => n * 10 ** power));
  return ticks.filter((tick) => Math.log10(tick) >= low && Math.log10(tick) <= high);
}

class LineChart {
  // A line has a `grid`, a `member` of it, a `stroke` and a `width`. With `top`, it is a band up to that member.
  constructor(card, lines) {
    Object.assign(this, { card, lines });
    this.lift = card.log ? (value) => Math.log10(Math.max(value, 0)) : (value) => value;
    [this.low, this.high] = this.range();
    this.ticks = (card.log ? logTicks : evenTicks)(this.low, this.high);
    this.labels = this.ticks.map((tick) => number(tick, 7));
  }

  cell({ grid, member, top = member }, column) {
    return [grid.range(column, member)[0], grid.range(column, top)[1]];
  }

  // Of what is in sight. Warm-up is left out if it would flatten the rest.
  range() {
    const [from, to] = this.card.view,
      all = [Infinity, -Infinity],
      settled = [Infinity, -Infinity];
    let lead = 0;
    for (const line of this.lines) {
      const { grid } = line;
      for (let column = 0; column < grid.width; column++) {
        if (grid.right[column] < from || grid.left[column] > to) continue;
        lead += grid.warm[column] ? -2 : 1;
        for (const value of this.cell(line, column).map(this.lift).filter(Number.isFinite)) {
          for (const ends of grid.warm[column] ? [all] : [all, settled])
            [ends[0], ends[1]] = [Math.min(ends[0], value), Math.max(ends[1], value)];
        }
      }
    }
    this.cut = lead > 0 && settled[0] <= settled[1] && all[1] - all[0] > 2.5 * (settled[1] - settled[0]);
    const [low, high] = this.cut ? settled : all;
    if (low > high) return [0, 1];
    const size = Math.max(Math.abs(low), Math.abs(high));
    const margin = low === high ? size / 10 || 1 : Math.max(0.06 * high - 0.06 * low, 1e-4 * size);
    return [low - margin, high + margin];
  }

  // How far up the chart a value lies, from 0 to 1.
  share(value) {
    return Math.min(Math.max((this.lift(value) / 2 - this.low / 2) / (this.high / 2 - this.low / 2), -50), 50);
  }

  draw() {
    const { card } = this,
      splits = () => this.ticks.map((tick) => this.share(tick));
    const axes = [this.xAxis(), { ...AXIS, size: card.gutter, splits, values: () => this.labels }];
    this.plot = card.plot(card.shares.height > 1 ? 190 : 250, axes, { range: [0, 1] }, (plot) => this.paint(plot));
  }

  xAxis() {
    const steps = [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 12, 15, 18].flatMap((power) => [1, 2, 5].map((n) => n * 10 ** power));
    const seconds = [0.001, 0.01, 0.05, 0.1, 0.5, 1, 2, 5, 10, 30, 60, 120, 300, 600, 1800, 3600, 7200, 21600];
    const { byStep } = this.card.chart,
      label = (tick, index) => (byStep ? (index ? "" : "step ") + whole(tick) : duration(tick));
    const incrs = byStep ? steps : [...seconds, ...steps.map((days) => days * 86400)];
    return { ...AXIS, size: 24, space: 64, incrs, values: (_, ticks) => ticks.map(label) };
  }

  // What was abandoned is painted apart and faded as a whole, since many faint lines would add up to a strong one.
  paint(plot) {
    const { ctx, bbox } = plot,
      { width, height } = ctx.canvas;
    this.bbox = bbox;
    this.x = (place) => plot.valToPos(place, "x", true);
    this.y = (value) => bbox.top + bbox.height * (1 - this.share(value));
    const parts = this.lines.flatMap((line) => line.grid.stretches.map((stretch) => ({ line, stretch })));
    const abandoned = parts.filter(({ line, stretch }) => line.grid.to[stretch.columns.at(-1)] >= stretch.until);
    if (abandoned.length) {
      const layer = Object.assign(element("canvas"), { width, height }).getContext("2d");
      for (const { line, stretch } of abandoned) {
        this.between(layer, this.x(stretch.until), Infinity, () => this.paintLine(layer, line, stretch));
      }
      this.between(ctx, -Infinity, Infinity, () =>
        Object.assign(ctx, { globalAlpha: FAINT }).drawImage(layer.canvas, 0, 0),
      );
    }
    for (const { line, stretch } of parts) {
      this.between(ctx, -Infinity, this.x(stretch.until), () => this.paintLine(ctx, line, stretch));
    }
    this.between(ctx, -Infinity, Infinity, () => this.paintMarks(ctx));
  }

  between(ctx, from, to, paint) {
    const { left, top, width, height } = this.bbox,
      room = 3 * devicePixelRatio; // For a dot on the edge.
    [from, to] = [Math.max(from, left - room), Math.min(to, left + width + room)];
    if (from >= to) return;
    ctx.save();
    ctx.beginPath();
    ctx.rect(from, top, to - from, height);
    ctx.clip();
    paint();
    ctx.restore();
  }

  // A line stops at a column whose values are all not finite, and where its member was absent for long.
  runs(line, { columns }) {
    const { grid, member } = line;
    const present = columns.filter(
      (column) => !Number.isNaN(this.cell(line, column)[1]) || grid.broken(column * grid.height + member),
    );
    return line.grid.runs(present).flatMap((run) => {
      const parts = [[]];
      for (const column of run) {
        if (this.cell(line, column).every(Number.isFinite)) parts.at(-1).push(column);
        else parts.push([]);
      }
      return parts.filter((part) => part.length);
    });
  }

  paintLine(ctx, line, stretch) {
    const { grid } = line,
      pixel = devicePixelRatio;
    Object.assign(ctx, { strokeStyle: line.stroke, fillStyle: line.stroke, lineJoin: "bevel" });
    for (const run of this.runs(line, stretch)) {
      const edge = (side) =>
        run.flatMap((column) => {
          const y = this.y(this.cell(line, column)[side]),
            places = new Set([grid.from[column], grid.to[column]]);
          return [...places].map((place) => [this.x(place), y]);
        });
      const isRange = run.some((column) => this.cell(line, column)[0] < this.cell(line, column)[1]);
      const corners = isRange ? [...edge(1), ...edge(0).reverse()] : edge(1),
        path = new Path2D();
      for (const [x, y] of corners) path.lineTo(x, y);
      if (isRange) path.closePath();
      if (corners.length === 1) dot(ctx, ...corners[0]);
      if (isRange && line.named) {
        ctx.globalAlpha = 0.25;
        ctx.fill(path);
        ctx.globalAlpha = 1;
      }
      ctx.lineWidth = (isRange ? Math.min(line.width, 1) : line.width) * pixel;
      ctx.setLineDash(isRange ? [] : (line.dash ?? []).map((length) => length * pixel));
      ctx.stroke(path);
    }
  }

  paintMarks(ctx) {
    Object.assign(ctx, { font: `${11 * devicePixelRatio}px system-ui`, textBaseline: "top" });
    this.markSpikes(ctx);
    this.markRestarts(ctx);
    this.markFinding(ctx);
    this.markUndrawn(ctx);
  }

  markSpikes(ctx) {
    const { shares, notes } = this.card;
    for (const { member, peak } of notes) {
      const line = this.lines.find((each) => each.grid === shares && each.member === member);
      if (line && peak) dot(Object.assign(ctx, { fillStyle: line.stroke }), this.x(peak.x), this.y(peak.value));
    }
  }

  // A label that would run into the one before it is left out.
  markRestarts(ctx) {
    const { summary, page } = this.card,
      { bbox } = this,
      pixel = devicePixelRatio,
      bottom = bbox.top + bbox.height;
    Object.assign(ctx, { strokeStyle: AXIS.stroke, fillStyle: AXIS.stroke, lineWidth: pixel, textAlign: "right" });
    ctx.setLineDash([3 * pixel, 3 * pixel]);
    let written = bbox.left;
    for (const stretch of summary.stretches.slice(1)) {
      const x = Math.round(this.x(stretch.begins)) + pixel / 2,
        label = page.stretchName(summary, stretch);
      if (stretch.begins < this.card.view[0] || stretch.begins > this.card.view[1]) continue;
      const width = ctx.measureText(label).width + 10 * pixel,
        before = x + width > bbox.left + bbox.width;
      ctx.stroke(new Path2D(`M${x} ${bbox.top}V${bottom}`));
      if ((before ? x - width : x) < written) continue;
      written = before ? x : x + width;
      ctx.fillText(label, written - 3 * pixel, bbox.top);
    }
  }

  markFinding(ctx) {
    if (this.card.mark === null) return;
    const { top, height } = this.bbox;
    Object.assign(ctx, { strokeStyle: "#d62728", lineWidth: devicePixelRatio });
    ctx.stroke(new Path2D(`M${this.x(this.card.mark)} ${top}v${height}`));
  }

  // What is in sight and cannot be drawn: each with its place, its sign, and what that means.
  undrawn() {
    const { summary, view } = this.card,
      found = [];
    for (let column = 0; column < summary.width; column++) {
      if (summary.to[column] < view[0] || summary.from[column] > view[1]) continue;
      const x = summary.from[column] / 2 + summary.to[column] / 2,
        [low, high] = this.cell({ grid: summary, member: 1, top: 2 }, column);
      const cut = this.cut && summary.warm[column],
        add = (sign, meaning) => found.push({ x, sign, meaning });
      if ([0, 1, 2].some((member) => summary.broken(3 * column + member))) add("✕", "✕ and black: NaN or infinite");
      else if (cut && this.share(high) > 1) add("▲", "▲▼ warm-up is off the scale");
      if (this.lift(low) === -Infinity) add("▼", "▼ zero or less");
      else if (cut && this.share(low) < 0) add("▼", "▲▼ warm-up is off the scale");
    }
    return found;
  }

  key() {
    return [...new Set(this.undrawn().map(({ meaning }) => meaning))];
  }

  markUndrawn(ctx) {
    const { top, height } = this.bbox;
    ctx.textAlign = "center";
    for (const { x, sign } of this.undrawn()) {
      ctx.fillStyle = sign === "✕" ? "#d62728" : AXIS.stroke;
      ctx.fillText(sign, this.x(x), sign === "▼" ? top + height - 11 * devicePixelRatio : top);
    }
  }
}

function dot(ctx, x, y) {
  ctx.beginPath();
  ctx.arc(x, y, 3 * devicePixelRatio, 0, 2 * Math.PI);
  ctx.fill();
}
