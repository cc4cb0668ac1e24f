// One metric: its notes, a line chart, and under that a heat map on the same axis.

const STRONG = ["#d62728", "#1f77b4", "#ff7f0e", "#2ca02c", "#9467bd", "#17becf", "#e377c2", "#8c564b"];
const MAX_NAMED = 16,
  MAX_DRAWN = 64,
  MAX_STRONG = 5;

class Card {
  // `page` holds what all cards share. See page.js.
  constructor(page) {
    Object.assign(this, { page, plots: [], switched: new Set(), zoomed: null, detail: null, mark: null });
    this.node = element("article", "card waiting", element("header", "", element("h3")));
    this.node.tabIndex = 0;
  }

  // `whole` has the grids of all of the run. While a served page is zoomed in, those of a `detail` stand for them.
  update(chart, roster) {
    if (this.chart?.byStep !== chart.byStep) [this.zoomed, this.detail, this.mark] = [null, null, null];
    if (this.roster?.labels.length !== roster.labels.length) this.detail = null;
    Object.assign(this, { chart, roster, whole: this.unpacked(chart) });
    Object.assign(this, this.whole);
    this.node.querySelector("h3").textContent = this.node.ariaLabel = chart.title;
    const [from, to] = [Math.min(...this.summary.from), Math.max(...this.summary.to)];
    this.extent = to - from > 1e-3 ? [from, to] : [chart.byStep ? from - 1 : Math.max(from - 1, 0), to + 1];
    return this;
  }

  unpacked({ summary, shares, byStep }) {
    const grid = (stored) => new Grid(stored, byStep, this.page.beginnings);
    return { summary: grid(summary), shares: grid(shares) };
  }

  get view() {
    return this.zoomed ?? this.extent;
  }

  // One slow step or sample is ordinary, so only the user's own keys can spike.
  compare(stepTime, charts) {
    const { users, section, subject } = this.chart;
    this.floor = section === "Time" && subject ? Math.max(stepTime / 20, 1) : 0;
    this.comparison = this.whole.comparison = new Comparison(this.shares, this.floor);
    this.notes = this.comparison
      .notes({ spikes: users, charts })
      .filter((note) => this.admits(note))
      .map((note) => this.placed(note));
  }

  // A name for the detail that the view needs and lacks. It changes when new values arrive within the view.
  wantedDetail() {
    if (!this.zoomed) return null;
    const { from, to, points, rough } = this.whole.shares,
      counts = points.filter((_, column) => to[column] >= this.view[0] && from[column] <= this.view[1]);
    const name = [...this.view, counts.reduce((sum, count) => sum + count, 0)].join();
    return (rough || counts.some((count) => count > 1)) && name !== this.detail?.name ? name : null;
  }

  setDetail(name, stored) {
    const grids = stored && this.unpacked(stored),
      fits = grids?.shares.height === this.roster.labels.length && stored.byStep === this.chart.byStep;
    this.detail = { name, grids: fits ? { ...grids, comparison: new Comparison(grids.shares, this.floor) } : null };
    this.draw();
  }

  admits({ member, attempt }) {
    const { section, subject, shared } = this.chart,
      rank = this.roster.numbers[member];
    // Rank 0 and its node also run the tracker and the hub.
    if (shared || (!rank && ["process", "host"].includes(subject))) return false;
    // The findings know who waited for whom, which the times alone do not show.
    return section !== "Time" || (this.page.blamedForTime(attempt)?.has(rank) ?? true);
  }

  // Adds the note's text. A spike gets its real step, if the summary knows it.
  placed(note) {
    const { summary, shares } = this,
      { column, sign, member } = note,
      end = sign > 0 ? summary.max : summary.min;
    const value = (at) => summary.range(at, sign > 0 ? 2 : 1)[sign > 0 ? 1 : 0];
    const [at] = (sign ? [...summary.from.keys()] : [])
      .filter((each) => summary.attempt[each] === note.attempt && end.id[each] === this.roster.ids[member])
      .filter((each) => end.x[each] >= shares.from[column] && end.x[each] <= shares.to[column])
      .sort((a, b) => sign * (value(b) - value(a)));
    const peak = at === undefined ? null : { x: end.x[at], value: value(at) };
    return { ...note, peak, text: note.verdict + this.when(note, peak) };
  }

  when({ column, last, points, fromStart, toEnd }, peak) {
    const { from, to } = this.shares,
      { byStep } = this.chart,
      unit = byStep ? "step " : "";
    const text = (place) => (byStep ? whole(place) : duration(Math.round(place)));
    if (!points) return ` at ${unit}${peak ? text(peak.x) : span(from[column], to[column], text)}`;
    const about = (this.shares.points[column] > 1 ? "about " : "") + unit;
    if (fromStart) return toEnd ? "" : ` until ${about}${text(to[last])}`;
    return ` from ${about}${text(from[column])}${toEnd ? "" : ` to ${text(to[last])}`}`;
  }

  who(member, attempt) {
    if (this.chart.shared) return "all ranks";
    const { labels, numbers, nodes } = this.roster,
      host = this.page.host(attempt, numbers[member], nodes);
    return host ? `${labels[member]} on ${host}` : labels[member];
  }

  toggle(member) {
    if (!this.roster.nodes) this.page.toggle(this.roster.numbers[member]);
  }

  // Null shows everything.
  zoom(view) {
    this.setView(view);
    this.page.onView();
    this.draw();
  }

  setView(view) {
    const [least, most] = this.extent,
      size = view && Math.min(view[1] - view[0], most - least);
    if (view && size < (this.chart.byStep ? 1 : 0.01)) return;
    const from = view && Math.min(Math.max(view[0], least), most - size);
    this.zoomed = view && size < most - least ? [from, from + size] : null;
    if (!this.zoomed) this.detail = null;
  }

  // A finding's place gets a mark, and a tenth of the run around it.
  focusOn(place) {
    const half = Math.max((this.extent[1] - this.extent[0]) / 20, 25);
    this.mark = Math.min(Math.max(place, this.extent[0]), this.extent[1]);
    this.zoom([this.mark - half, this.mark + half]);
  }

  build() {
    this.logButton = button("log", () => Object.assign(this, { chosenLog: !this.log }).draw());
    this.resetButton = button("reset zoom", () => {
      this.node.focus({ preventScroll: true }); // The button is about to go.
      this.zoom(null);
    });
    this.node.firstChild.append(this.resetButton, this.logButton);
    [this.note, this.legend, this.area, this.foot] = ["odd", "legend", "plots", "scale"].map((name) =>
      this.node.appendChild(element("div", name)),
    );
    this.input = new Input(this, this.area);
    this.node.classList.remove("waiting");
  }

  noteText() {
    if (!this.notes.length) return "";
    const [{ member, text, attempt }] = this.notes,
      others = new Set(this.notes.map((note) => note.member)).size - 1;
    return `${this.roster.labels[member]} ${text}${this.page.during(attempt)}${others ? `, and ${others} more` : ""}`;
  }

  draw() {
    if (!this.area) this.build();
    Object.assign(this, this.detail?.grids ?? this.whole);
    this.logButton.disabled = !this.whole.summary.high.some((value) => value > 0);
    this.log = this.chosenLog ?? wantsLog(this.whole);
    this.note.textContent = this.noteText();
    this.area.style.minHeight = `${this.area.offsetHeight}px`; // Or the page would shrink and scroll meanwhile.
    this.plots.splice(0).forEach((plot) => plot.destroy());
    // From the back to the front.
    const lines = [...this.band(), ...this.memberLines(), ...this.mergedLines()];
    // A sum would flatten the other lines, so it starts switched off.
    for (const line of lines) line.shown = this.switched.has(line.label) === (line.label === "sum");
    this.lineChart = new LineChart(
      this,
      lines.filter((line) => line.shown),
    );
    this.gutter = Math.max(58, 14 + 7 * Math.max(...this.lineChart.labels.map((label) => label.length)));
    this.lineChart.draw();
    this.heatMap = this.shares.height > 1 ? new HeatMap(this) : null;
    this.heatMap?.draw();
    this.showLegend(lines);
    const remark = element("span", "remark", this.lineChart.key().join(" · "));
    this.foot.replaceChildren(remark, ...(this.heatMap?.key() ?? []));
    this.logButton.ariaPressed = this.log;
    this.resetButton.hidden = !this.zoomed;
    this.page.onDrawn(this);
  }

  // Few members all get a name. Of many, the odd and the highlighted ones stand out from the rest.
  memberLines() {
    const { labels, numbers, nodes } = this.roster,
      count = labels.length,
      members = [...labels.keys()],
      { colours } = this.page;
    const pinned = members.filter((member) => !nodes && this.page.pinned.has(numbers[member])).slice(0, MAX_DRAWN);
    const strong = [
      ...new Set([...pinned, ...[...new Set(this.notes.map((note) => note.member))].slice(0, MAX_STRONG)]),
    ];
    // A rank keeps its colour in a chart that lacks some of the others.
    const byNumber = new Set(numbers).size === count && numbers.at(-1) < MAX_NAMED;
    const rest = count > MAX_DRAWN ? [] : members.filter((member) => !strong.includes(member));
    return [...rest, ...[...strong].reverse()].map((member) => {
      const place = strong.indexOf(member),
        named = count <= MAX_NAMED || place >= 0;
      const own = colours[(byNumber ? numbers[member] : member) % colours.length];
      const dimmed = pinned.length && !pinned.includes(member) ? `${own}50` : own;
      const stroke = count <= MAX_NAMED ? dimmed : place >= 0 ? STRONG[place % STRONG.length] : `${own}40`;
      // Browsers draw a line of one device pixel many times faster than a wider one.
      const width = place >= 0 ? 2 : count > MAX_NAMED ? 1 / devicePixelRatio : 1;
      return {
        grid: this.shares,
        member,
        named,
        stroke,
        width,
        label: this.chart.shared ? "all ranks" : labels[member],
      };
    });
  }

  band() {
    const band = {
      grid: this.summary,
      member: 1,
      top: 2,
      label: "min to max",
      named: true,
      stroke: "#8e99a8",
      width: 1,
    };
    return this.shares.height > MAX_DRAWN ? [band] : [];
  }

  mergedLines() {
    const line = {
      grid: this.summary,
      member: 0,
      label: this.chart.merged,
      named: true,
      stroke: "#1c2430",
      width: 1,
      dash: [4, 3],
    };
    return line.label && this.shares.height > 1 ? [line] : [];
  }

  showLegend(lines) {
    const place = (line) => (line.grid === this.shares ? line.member : Infinity),
      focused = [...this.legend.children].indexOf(document.activeElement);
    const named = lines.filter((line) => line.named).sort((a, b) => place(a) - place(b) || 0),
      faint = lines.length - named.length;
    this.legend.replaceChildren(
      ...named.map(({ label, stroke, shown }) => {
        const entry = button([swatch(stroke), label], () => {
          if (!this.switched.delete(label)) this.switched.add(label);
          this.draw();
        });
        return Object.assign(entry, { ariaPressed: shown });
      }),
    );
    if (faint) this.legend.append(element("span", "note", `${faint} faint lines, named on hover`));
    this.legend.children[focused]?.focus();
  }

  plot(height, axes, y, draw) {
    const plot = new uPlot(
      {
        width: this.area.clientWidth,
        height,
        axes,
        padding: [6, 14, 2, 0],
        series: [{}, { paths: () => null, points: { show: false } }],
        legend: { show: false },
        cursor: { show: false },
        scales: { x: { time: false, range: [...this.view] }, y },
        hooks: { draw: [draw] },
      },
      [this.view, [0, 1]],
      this.area,
    );
    this.plots.push(plot);
    return plot;
  }
}
