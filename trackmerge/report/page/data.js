// Unpacks a grid (see packing.py), and says which of its columns belong together.

const GAP = 8; // A pause this many times longer than those around it is not bridged.

function bytes(text) {
  const binary = atob(text),
    decoded = new Uint8Array(binary.length);
  for (let i = 0; i < binary.length; i++) decoded[i] = binary.charCodeAt(i);
  return decoded.buffer;
}

// The loops over cells are plain ones, because the typed arrays' own map and filter are many times slower.
function sortedFinite(values) {
  const finite = new Float64Array(values.length);
  let count = 0;
  for (let i = 0; i < values.length; i++) if (Number.isFinite(values[i])) finite[count++] = values[i];
  return finite.subarray(0, count).sort();
}

const middle = (sorted) => sorted[(sorted.length - 1) >> 1] / 2 + sorted[sorted.length >> 1] / 2;
const median = (values) => middle(sortedFinite(values));

function quantile(values, share) {
  const sorted = sortedFinite(values);
  return sorted[Math.round(share * (sorted.length - 1))];
}

function widened(halves) {
  const words = new Uint32Array(halves.length);
  for (let i = 0; i < halves.length; i++) words[i] = halves[i] << 16;
  return words.buffer;
}

// A column holds the lowest and highest value of each member, for one point or for several of one attempt.
// A stretch is one pass along the axis: an attempt, or a part of one that went back to an earlier step.
class Grid {
  constructor(stored, byStep, beginnings) {
    const width = (this.width = stored.width),
      field = (array, n) => array.subarray(n * width, (n + 1) * width);
    const places = new Float64Array(bytes(stored.places)),
      counts = new Uint32Array(bytes(stored.counts));
    [this.first, this.last, this.start, this.end] = [0, 1, 2, 3].map((n) => field(places, n));
    [this.attempt, this.lap, this.points] = [0, 1, 2].map((n) => field(counts, n));
    [this.from, this.to] = byStep ? [this.first, this.last] : [this.start, this.end];
    this.rough = stored.rough;
    if (this.rough) [this.base, this.floor, this.ceiling] = [4, 5, 6].map((n) => field(places, n));
    else [this.min, this.max] = [0, 1].map((n) => ({ x: field(places, 4 + n), id: field(counts, 3 + n) }));
    this.low = this.decode(stored.low, stored.scale);
    this.high = stored.high === null ? this.low : this.decode(stored.high, stored.scale);
    this.bits = stored.broken && new Uint8Array(bytes(stored.broken));
    this.height = this.low.length / width;
    this.stretches = this.divide(byStep, beginnings);
    this.measure();
  }

  decode(text, scale) {
    const buffer = this.rough ? widened(new Uint16Array(bytes(text))) : bytes(text);
    const cells = new Float64Array(new Float32Array(buffer)),
      height = cells.length / this.width;
    for (let column = 0, i = 0; column < this.width; column++) {
      for (const end = i + height; i < end; i++) {
        cells[i] *= scale;
        if (!this.rough) continue;
        cells[i] = Math.min(Math.max(cells[i] + this.base[column], this.floor[column]), this.ceiling[column]);
      }
    }
    return cells;
  }

  // A stretch `begins` where its attempt did, however rare the key. From `until` on, a later one has done it again.
  divide(byStep, beginnings) {
    const stretches = [];
    for (let column = 0; column < this.width; column++) {
      const open = stretches.at(-1),
        attempt = this.attempt[column];
      if (open?.attempt === attempt && !(byStep && this.goesBack(column, open.columns))) open.columns.push(column);
      else stretches.push({ attempt, columns: [column] });
    }
    let until = Infinity;
    for (const stretch of [...stretches].reverse()) {
      stretch.columns.sort((a, b) => this.from[a] - this.from[b]);
      stretch.until = until;
      const opens = stretches.find(({ attempt }) => attempt === stretch.attempt) === stretch,
        begun = opens ? beginnings[stretch.attempt]?.[byStep ? "step" : "time"] : null;
      // A key with an axis of its own, such as epochs, may begin before that.
      stretch.begins = Math.min(this.from[stretch.columns[0]], begun ?? Infinity);
      if (byStep) until = Math.min(until, stretch.begins);
    }
    return stretches;
  }

  // One old step that is logged again is no new pass. Most of the steps since then have to be.
  goesBack(column, earlier) {
    if (!this.lap[column] || this.first[column] >= this.first[column - 1]) return false;
    let repeated = 0;
    for (let at = column; at < this.width && this.lap[at]; at++) repeated += this.points[at];
    const passed = earlier.filter((at) => this.first[at] >= this.first[column]);
    return 2 * repeated >= passed.reduce((sum, at) => sum + this.points[at], 0);
  }

  // Each column gets the part of the axis that it stands for. The first points of an attempt are its warm-up.
  measure() {
    [this.left, this.right, this.warm] = [
      Float64Array.from(this.from),
      Float64Array.from(this.to),
      new Uint8Array(this.width),
    ];
    this.stretches.forEach((stretch, index) => {
      for (const run of this.runs(stretch.columns)) {
        for (let i = 1; i < run.length; i++) {
          const gap = Math.max(this.from[run[i]] - this.to[run[i - 1]], 0);
          this.right[run[i - 1]] += gap / 2;
          this.left[run[i]] -= gap / 2;
        }
      }
      stretch.points = stretch.columns.reduce((sum, column) => sum + this.points[column], 0);
      const opens = this.stretches[index - 1]?.attempt !== stretch.attempt;
      let left = opens && stretch.columns.length >= 5 ? Math.min(stretch.points / 10, 5) : 0;
      for (let i = 0; left > 0; left -= this.points[stretch.columns[i++]]) this.warm[stretch.columns[i]] = 1;
    });
  }

  // Cuts columns into the runs that a line may join.
  runs(columns) {
    const gaps = columns.map((column, i) => (i ? this.from[column] - this.to[columns[i - 1]] : 0));
    const usual = median(gaps.filter((gap) => gap > 0)),
      runs = [];
    columns.forEach((column, i) => {
      if (!i || gaps[i] > GAP * Math.max(gaps[i - 1], gaps[i + 1] ?? 0, usual)) runs.push([]);
      runs.at(-1).push(column);
    });
    return runs;
  }

  // Whether the cell has a value that is not finite.
  broken(cell) {
    return Boolean(this.bits && this.bits[cell >> 3] & (1 << (cell & 7)));
  }

  // Of the finite values. NaN where there is none.
  range(column, member) {
    return [this.low[column * this.height + member], this.high[column * this.height + member]];
  }

  // The column of each stretch that covers this place, the latest first.
  at(x, tolerance) {
    const distance = (column) => Math.max(this.from[column] - x, x - this.to[column], 0);
    return this.stretches
      .flatMap((stretch) => {
        const column = stretch.columns.reduce((best, other) => (distance(other) < distance(best) ? other : best));
        const covers = x >= this.left[column] - tolerance && x <= this.right[column] + tolerance;
        return covers ? [{ stretch, column, distance: distance(column) }] : [];
      })
      .reverse();
  }
}
