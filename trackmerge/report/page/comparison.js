// Finds the members that differ from the rest. The notes and the heat map both come from here.
//
// A cell's distance from the median of all members at that moment is counted in units. A unit is four standard
// deviations of the members around that moment, and at least 15% of the median. So the scale of a metric does not
// matter, nor how it changes. A member is odd if it stays over one unit away, or spikes as no others do.
//
// Among many keys, ranks and steps, noise alone does both now and then. So a note also needs that the noise which the
// same key shows elsewhere would rarely give one anywhere on the page.

const SIGMAS = 4 * 1.48,
  LEAST_SHARE = 0.15,
  NEIGHBOURS = 5;
const SPIKE = 4,
  SPIKE_LEAD = 3;
const CHANCE = 0.01; // That noise gives a page a note.
const SLACK = 3; // A note that begins or ends within so many columns of its attempt does not say where.

// The median distance from the median. Dropping the furthest half is much quicker than sorting a second time.
function spreadOf(sorted) {
  const centre = middle(sorted);
  let [low, high] = [0, sorted.length - 1];
  while (high - low > sorted.length >> 1) {
    if (centre - sorted[low] > sorted[high] - centre) low++;
    else high--;
  }
  return Math.max(centre - sorted[low], sorted[high] - centre);
}

// How many standard deviations a normal value exceeds with this chance (Abramowitz and Stegun, 26.2.22).
function sigmasFor(chance) {
  const t = Math.sqrt(-2 * Math.log(chance));
  return t - (2.30753 + 0.27061 * t) / (1 + 0.99229 * t + 0.04481 * t * t);
}

// For each column, how far apart a member's lowest and highest value usually are. A few members show that.
function usualRanges({ width, height, low, high }) {
  const stride = Math.ceil(height / 32),
    members = Array.from({ length: Math.ceil(height / stride) }, (_, i) => i * stride);
  const usual = (first) => median(members.map((member) => high[first + member] - low[first + member]));
  return Float64Array.from({ length: width }, (_, column) => (high === low ? 0 : usual(column * height)));
}

// The distances of one side of the cells, their lows or their highs.
function distances(grid, cells, floor, ranges) {
  const { width, height } = grid,
    medians = new Float64Array(width),
    spreads = new Float64Array(width);
  const present = new Uint32Array(width),
    levels = new Float64Array(width), // The medians, in units.
    found = new Float32Array(cells.length);
  for (let column = 0, first = 0; column < width; column++, first += height) {
    const sorted = sortedFinite(cells.subarray(first, first + height));
    [present[column], medians[column], spreads[column]] = [sorted.length, middle(sorted), spreadOf(sorted)];
  }
  for (const { columns } of grid.stretches) {
    // Two members are always equally far from their median, so their noise is how that distance changes.
    const offset = (column) => cells[column * height] - medians[column];
    const change = (column, i) => Math.abs(offset(column) - offset(columns[i - 1])) / Math.SQRT2;
    const noise = columns.map(height > 2 ? (column) => spreads[column] : change);
    const reach = Math.max(NEIGHBOURS, Math.ceil(36 / height)); // Few members need more columns to show their noise.
    const wide = columns.map((column) => ranges[column]);
    columns.forEach((column, i) => {
      const around = (values) => median(values.slice(Math.max(i - reach, 0), i + reach + 1)) || 0;
      const spread = Math.max(around(noise), height > 2 ? noise[i] : 0);
      const least = Math.max(LEAST_SHARE * Math.abs(medians[column]), around(wide), floor, 1e-300);
      const unit = Math.max(SIGMAS * spread, least);
      levels[column] = medians[column] / unit;
      for (let at = column * height, end = at + height; at < end; at++) {
        found[at] = Math.min(Math.max((cells[at] - medians[column]) / unit, -1e6), 1e6);
      }
    });
  }
  return { medians, levels, present, found };
}

class Comparison {
  // No distance under `floor` counts.
  constructor(grid, floor) {
    const ranges = usualRanges(grid);
    this.grid = grid;
    this.lows = distances(grid, grid.low, floor, ranges);
    this.highs = grid.high === grid.low ? this.lows : distances(grid, grid.high, floor, ranges);
  }

  // The page has so many `charts`. With `spikes`, one point can make a member odd.
  notes({ spikes, charts }) {
    const chance = CHANCE / charts / this.grid.stretches.length;
    const found = this.grid.stretches.flatMap((stretch) =>
      this.examine(stretch, spikes, chance).map((note) => ({ ...note, attempt: stretch.attempt })),
    );
    // The strongest note of each member in each attempt.
    const best = new Map(
      found.sort((a, b) => a.score - b.score).map((note) => [`${note.attempt} ${note.member}`, note]),
    );
    return [...best.values()].sort((a, b) => b.score - a.score || a.member - b.member);
  }

  // Signed, in units. NaN where the member is absent.
  distance(cell) {
    const low = this.lows.found[cell],
      high = this.highs.found[cell];
    return Math.abs(low) > Math.abs(high) ? low : high;
  }

  examine(stretch, spikes, chance) {
    // Without a majority, no one is the odd one.
    const columns = stretch.columns.filter((column) => !this.grid.warm[column] && this.highs.present[column] > 2);
    const lasting = Math.max(stretch.points / 20, Math.min(stretch.points / 4, 20), 8);
    const members = columns.length ? Array.from({ length: this.grid.height }, (_, member) => member) : [];
    const steady = members
      .flatMap((member) => [1, -1].map((sign) => this.steady(member, columns, sign)))
      .filter((note) => note.points >= lasting);
    const lasts = this.beyondChance(steady, members, columns, chance),
      odd = new Set(lasts.map((note) => note.member));
    const sudden = spikes ? this.sudden(members, columns, odd, chance) : [];
    return [...this.broken(stretch), ...lasts, ...sudden];
  }

  // The runs that are too long for noise, by how often the other members are far.
  beyondChance(notes, members, columns, chance) {
    if (!notes.length) return [];
    const { height } = this.grid,
      cells = members.length * columns.length;
    const isFar = (cell) => this.lows.found[cell] > 1 || this.highs.found[cell] < -1;
    const far = members.map((member) => columns.filter((column) => isFar(column * height + member)).length),
      total = far.reduce((sum, count) => sum + count, 0);
    return notes.filter(({ member, column, last }) => {
      const share = (total - far[member] + 1) / (cells - columns.length + 2);
      const run = columns.slice(columns.indexOf(column), columns.indexOf(last) + 1);
      return cells * share ** run.filter((at) => isFar(at * height + member)).length < chance;
    });
  }

  // The longest time for which even a member's nearest values are far, with at most one point in four that is not.
  steady(member, columns, sign) {
    const { height, points } = this.grid,
      found = (sign > 0 ? this.lows : this.highs).found;
    let best = 0,
      sum = 0,
      from = 0,
      column = 0,
      last = 0;
    for (const at of columns) {
      const distance = sign * found[at * height + member];
      if (Number.isNaN(distance)) continue;
      if (!sum) from = at;
      sum = Math.max(sum + points[at] * (distance > 1 ? 1 : -3), 0);
      if (sum > best) [best, column, last] = [sum, from, at];
    }
    const ends = { fromStart: columns.indexOf(column) < SLACK, toEnd: columns.indexOf(last) >= columns.length - SLACK };
    return { member, column, last, ...ends, points: best, score: 1e7 + best, verdict: sign > 0 ? "is high" : "is low" };
  }

  // Noise with a long tail gives every member a spike. A note needs one that is far beyond most members' largest.
  sudden(members, columns, odd, chance) {
    const peaks = members.map((member) => [1, -1].map((sign) => this.peak(member, columns, sign)));
    const largest = peaks.map(([up, down]) => Math.max(up.score, down.score)).sort((a, b) => b - a);
    const ordinary = largest[Math.max(Math.min(members.length >> 2, 10), 1)];
    const found = peaks.flat().filter(({ score }) => score > SPIKE && score > SPIKE_LEAD * ordinary),
      usual = members.filter((member) => !odd.has(member));
    return found.filter(({ score, sign }) => !usual.length || score > this.reach(usual, columns, sign, chance));
  }

  // The distance that the noise exceeds with this chance. Its tail is continued as a log-normal one, from its median
  // and a high quantile, and further if that rests on few cells.
  reach(members, columns, sign, chance) {
    const { height, points } = this.grid,
      { found, levels } = sign > 0 ? this.highs : this.lows;
    const count = members.length * columns.reduce((sum, column) => sum + points[column], 0),
      sizes = sortedFinite(columns.flatMap((column) => members.map((member) => sign * found[column * height + member])));
    const few = Math.round(Math.max(Math.min(sizes.length / 10, 12), sizes.length / 100, 2));
    if (sizes.length < 4 * few) return Infinity;
    // How far the noise's zero lies from its median. Noise around zero has no such end.
    const level = sign * median(columns.map((column) => levels[column])),
      origin = level > 0.1 ? level : 1;
    const far = Math.log1p(Math.max(sizes.at(-few), 0) / origin),
      [middle, high, last] = [sizes.length / 2, few, chance].map((cells) => sigmasFor(cells / count));
    return origin * Math.expm1(far + (far / (high - middle)) * (1 + 2 / Math.sqrt(few)) * (last - high));
  }

  peak(member, columns, sign) {
    const { height } = this.grid,
      { found } = sign > 0 ? this.highs : this.lows;
    let score = 0,
      column = 0;
    for (const at of columns) {
      const cell = at * height + member;
      if (sign * found[cell] > score) [score, column] = [sign * found[cell], at];
    }
    return { member, sign, column, score, verdict: sign > 0 ? "spikes" : "dips" };
  }

  // Later values that are not finite follow from the first, so only those who were first are named.
  broken({ columns }) {
    const { grid } = this,
      all = [...Array(grid.height).keys()];
    const brokenIn = (column) => all.filter((member) => grid.broken(column * grid.height + member));
    const column = grid.bits ? columns.find((at) => brokenIn(at).length) : undefined;
    if (column === undefined) return [];
    const members = brokenIn(column),
      whole = all.filter((member) => !members.includes(member) && !Number.isNaN(grid.range(column, member)[0]));
    if (members.length > whole.length) return [];
    return members.map((member) => ({ member, column, score: 1e18, verdict: "is not finite" }));
  }
}
