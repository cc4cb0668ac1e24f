// The heat map of a card: a row for each member, on the axis of the line chart above it.

const DIVERGING = [
  [33, 102, 172],
  [190, 216, 234],
  [247, 247, 247],
  [250, 204, 184],
  [190, 24, 35],
];
const SEQUENTIAL = [
  [255, 255, 217],
  [161, 218, 180],
  [65, 182, 196],
  [34, 94, 168],
  [8, 29, 88],
];
const DEEPEST = 2; // The distance, in the comparison's units, that gets the full colour.

function shade(stops, share) {
  const at = Math.min(Math.max(share || 0, 0), 1) * (stops.length - 1),
    below = Math.min(Math.floor(at), stops.length - 2);
  return stops[below].map((part, i) => part + (stops[below + 1][i] - part) * (at - below));
}

class HeatMap {
  constructor(card) {
    Object.assign(this, { card, shares: card.shares, byValue: card.page.colouring === "value" });
    this.pixels = Math.min(Math.max(this.shares.height * 10, 36), 128);
    // The members that share a row. A row is never thinner than two pixels.
    this.crowd = Math.ceil(this.shares.height / (this.pixels / 2));
    this.values = new LineChart(card, [{ grid: card.summary, member: 1, top: 2 }]);
  }

  draw() {
    const { height } = this.shares,
      { numbers, nodes } = this.card.roster;
    const stride = 2 ** Math.ceil(Math.log2(Math.max((height * 14) / this.pixels, 1)));
    const splits = () => [...numbers.keys()].filter((member) => member % stride === 0).map((member) => member + 0.5);
    const values = (_, ticks) => ticks.map((tick) => `${nodes ? "node" : "rank"} ${numbers[Math.floor(tick)]}`);
    const axes = [{ show: false }, { ...AXIS, size: this.card.gutter, gap: 2, grid: { show: false }, splits, values }];
    this.plot = this.card.plot(this.pixels + 8, axes, { range: [0, height], dir: -1 }, (plot) => this.paint(plot));
  }

  key() {
    const bar = element("i"),
      ends = [this.values.low, this.values.high].map((end) => number(this.card.log ? 10 ** end : end, 3));
    bar.style.background = `linear-gradient(90deg,${(this.byValue ? SEQUENTIAL : DIVERGING).map((stop) => `rgb(${stop})`)})`;
    const [low, high] = this.byValue ? ends : ["far below", "far above the others"];
    return [low, bar, high];
  }

  // How unusual a cell is, or -1 if it is absent.
  size(cell) {
    if (this.shares.broken(cell)) return Infinity;
    const size = Math.abs(this.card.comparison.distance(cell));
    return size >= 0 ? size : -1;
  }

  // A shared row shows its most unusual member, so one rank in a thousand is still seen.
  loudest(column, member) {
    const { height } = this.shares,
      first = member - (member % this.crowd);
    let best = first;
    for (let other = first + 1; other < Math.min(first + this.crowd, height); other++) {
      if (this.size(column * height + other) > this.size(column * height + best)) best = other;
    }
    return best;
  }

  paint(plot) {
    const { ctx, bbox } = plot,
      { height } = this.shares,
      across = Math.round(bbox.width);
    const image = ctx.createImageData(across, Math.round(bbox.height)),
      spans = this.spans(plot, across);
    const top = (member) => Math.round((Math.min(member, height) / height) * image.height);
    for (let first = 0; first < height; first += this.crowd) {
      const row = this.row(first, spans, across);
      for (let y = top(first); y < top(first + this.crowd); y++) image.data.set(row, y * across * 4);
    }
    ctx.putImageData(image, Math.round(bbox.left), Math.round(bbox.top));
  }

  // The pixels of each column that is in sight, at least two. From `cut` on they are faint.
  spans(plot, across) {
    const { left, right, stretches } = this.shares,
      pixel = (x) => Math.round(plot.valToPos(x, "x", true) - plot.bbox.left);
    return stretches.flatMap(({ columns, until }, layer) =>
      columns.flatMap((column) => {
        const from = pixel(left[column]),
          to = Math.max(pixel(right[column]), from + 2);
        const span = {
          column,
          layer,
          cut: pixel(until),
          from: Math.min(Math.max(from, 0), across - 2),
          to: Math.min(Math.max(to, 2), across),
        };
        return to < 0 || from > across ? [] : [span];
      }),
    );
  }

  // A later stretch covers an earlier one. Within one, the most unusual cell of a pixel wins. An absent cell is blank.
  row(first, spans, across) {
    const row = new Uint8ClampedArray(across * 4),
      sizes = new Float64Array(across),
      layers = new Int32Array(across).fill(-1);
    for (const { column, layer, cut, from, to } of spans) {
      const cell = column * this.shares.height + this.loudest(column, first),
        size = this.size(cell);
      if (size < 0) continue;
      const colour = this.heat(cell);
      for (let x = from; x < to; x++) {
        if (layers[x] === layer && size <= sizes[x]) continue;
        [layers[x], sizes[x], row[x * 4 + 3]] = [layer, size, x > cut ? 255 * FAINT : 255];
        row.set(colour, x * 4);
      }
    }
    return row;
  }

  heat(cell) {
    const { low, high } = this.shares;
    if (this.shares.broken(cell)) return [0, 0, 0];
    if (this.byValue) return shade(SEQUENTIAL, this.values.share(low[cell] / 2 + high[cell] / 2));
    return shade(DIVERGING, 0.5 + this.card.comparison.distance(cell) / DEEPEST / 2);
  }
}
