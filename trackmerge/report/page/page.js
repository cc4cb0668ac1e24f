// Lays out the findings, the odd ranks, the cards and the table of ranks. A card is drawn when it comes into sight.

const byId = (id) => document.getElementById(id);
const report = JSON.parse(byId("data").textContent);
const SHOWN = 5; // Of findings, of odd ranks, and of one rank's notes. The rest unfold.
const blamedBy = (finding) => finding.ranks;
const rowsOf = (attempt) => report.ranks.filter((row) => row.first <= attempt && attempt <= row.last);
const hosts = report.attempts
  .map((_, attempt) => rowsOf(attempt).filter((row) => row.host))
  .map((rows) => ({
    ranks: new Map(rows.map((row) => [row.rank, row.host])),
    nodes: new Map(rows.map((row) => [row.node, row.host])),
  }));
const knownRanks = [...report.ranks.map((row) => row.rank), ...report.rosters.map(({ numbers }) => numbers.at(-1))];
const mostRanks = knownRanks.reduce((most, rank) => Math.max(most, rank + 1), 0);

const page = {
  attempts: report.attempts,
  colours: report.colours,
  pinned: new Set(),
  colouring: "difference",

  host: (attempt, number, isNode) => hosts[attempt][isNode ? "nodes" : "ranks"].get(number),

  during: (attempt) => (report.attempts.length > 1 ? `, in attempt ${report.attempts[attempt]}` : ""),

  stretchName(grid, stretch) {
    const again = grid.stretches.find(({ attempt }) => attempt === stretch.attempt) !== stretch;
    return `attempt ${report.attempts[stretch.attempt]}${again ? ", again" : ""}`;
  },

  // Null if no finding of that attempt says where its time went.
  blamedForTime(attempt) {
    const own = report.findings.filter(
      (each) => each.attempt === attempt && ["straggler", "imbalance", "heavy_stage"].includes(each.kind),
    );
    return own.length ? new Set(own.flatMap(blamedBy)) : null;
  },

  toggle(rank) {
    if (!this.pinned.delete(rank)) this.pinned.add(rank);
    byId("pinned").value = [...this.pinned].join(", ");
    applyHighlight();
  },

  tip(lines, event) {
    const tip = byId("tip");
    tip.replaceChildren(...lines);
    tip.hidden = !lines.length;
    if (tip.hidden) return;
    tip.style.left = "0";
    const fits = event.clientX + tip.offsetWidth + 32 < innerWidth,
      left = fits ? event.clientX + 16 : event.clientX - tip.offsetWidth - 16;
    tip.style.left = `${Math.max(left, 4)}px`;
    tip.style.top = `${Math.max(Math.min(event.clientY + 16, innerHeight - tip.offsetHeight - 4), 0)}px`;
  },
};

const cards = new Map(
  report.charts.map((chart) => new Card(chart, report.rosters[chart.roster], page)).map((card) => [card.node, card]),
);
const sight = new IntersectionObserver(
  (changes) => {
    for (const { target } of changes.filter((change) => change.isIntersecting)) {
      sight.unobserve(target);
      cards.get(target).draw();
    }
  },
  { rootMargin: "100px" },
);

function redraw() {
  for (const node of cards.keys()) sight.observe(node);
}

function folded(nodes) {
  const later = nodes.slice(SHOWN);
  return later.length
    ? [
        ...nodes.slice(0, SHOWN),
        element("details", "", element("summary", "", `${whole(later.length)} more`), ...later),
      ]
    : nodes;
}

function compare() {
  const steps = [...cards.values()].find(({ chart }) => chart.section === "Time" && chart.subject === "step");
  const stepTime = steps ? median(steps.shares.low) || 0 : 0;
  for (const card of cards.values()) card.compare(stepTime);
}

function showFacts() {
  const last = report.attempts.length - 1,
    when = (seconds) => new Date(seconds * 1000).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "short" });
  const facts = [
    plural(rowsOf(last).length, "rank"),
    plural(hosts[last].nodes.size, "node"),
    plural(cards.size, "metric"),
  ];
  if (last) facts.splice(0, 2, `${plural(last + 1, "attempt")}, the last with ${facts[0]} on ${facts[1]}`);
  document.title = byId("run").textContent = report.name || report.run;
  const times = [`started ${when(report.started)}`, `written ${when(report.written)}`];
  byId("facts").textContent = [...facts, ...times, ...(report.name ? [`run ${report.run}`] : [])].join(" · ");
}

function showAccount() {
  if (!report.account) return;
  const { sentence, parts, functions, lines } = report.account, bar = element("div", "bar"), legend = element("div", "legend");
  parts.forEach(([name, time, share], index) => {
    if (time === "not seen") legend.append(element("span", "", `${name} not seen`));
    if (share < 0.0005) return;
    const piece = element("span", ""), swatch = element("i", "");
    piece.style.flexGrow = share;
    piece.style.background = swatch.style.background = name === "other" ? "#999" : report.colours[index];
    bar.append(piece);
    legend.append(element("span", "", swatch, `${name} ${time} (${Math.round(100 * share)}%)`));
  });
  const [goodput, ...more] = lines.map((line) => element("p", "", line));
  byId("account").append(element("strong", "", sentence), bar, legend, ...functions.map((line) => element("p", "function", line)), element("details", "", element("summary", "", goodput.textContent), ...more));
  byId("account").hidden = false;
}

function findingNode({ title, text, time, attempt }) {
  const [first, ...rest] = text.split("\n");
  const after = element("span", "note", ` after ${duration(Math.round(time - report.started))}${page.during(attempt)}`);
  const node = element("div", "finding", element("strong", "", title), after, element("p", "", first));
  if (rest.length) node.append(Object.assign(element("pre", "", rest.join("\n")), { tabIndex: 0 }));
  return node;
}

function showFindings() {
  const notes = cards.size ? report.notes : ["Nothing has been logged.", ...report.notes];
  byId("findings").append(
    ...folded(report.findings.map(findingNode)),
    ...notes.map((note) => element("p", "note", note)),
  );
}

function noteLink({ card, note }) {
  const link = Object.assign(element("a", "", `${card.chart.title} ${note.text}`), { href: `#${card.node.id}` });
  link.onclick = (event) => {
    event.preventDefault(); // In a tracker's frame, following it would leave the page.
    if (card.node.hidden) {
      byId("filter").value = "";
      applyFilter();
    }
    if (!page.pinned.has(card.roster.numbers[note.member])) card.toggle(note.member);
    card.node.scrollIntoView();
    card.node.focus({ preventScroll: true });
  };
  return link;
}

// Ranks that a finding blames come first, and then those with the most notes.
function showOddRanks() {
  const groups = new Map(),
    blamed = new Set(report.findings.flatMap(blamedBy));
  for (const card of cards.values()) {
    for (const note of card.notes) {
      const who = card.who(note.member, note.attempt) + page.during(note.attempt);
      if (!groups.has(who))
        groups.set(who, { who, own: [], blamed: !card.roster.nodes && blamed.has(card.roster.numbers[note.member]) });
      groups.get(who).own.push({ card, note });
    }
  }
  const sorted = [...groups.values()].sort((a, b) => b.blamed - a.blamed || b.own.length - a.own.length);
  byId("odd").append(
    ...folded(
      sorted.map(({ who, own }) => element("div", "row", element("strong", "", who), ...folded(own.map(noteLink)))),
    ),
  );
  byId("odd").hidden = !groups.size;
}

function showCards() {
  [...cards.keys()].forEach((node, index) => (node.id = `chart-${index}`));
  for (const name of new Set(report.charts.map((chart) => chart.section))) {
    const own = [...cards.values()].filter((card) => card.chart.section === name).map((card) => card.node);
    byId("charts").append(element("section", "", element("h2", "", name), element("div", "cards", ...own)));
  }
}

function showRanks() {
  for (const { rank, first, last, node, host, gpu, step, state } of report.ranks) {
    const blamed = report.findings.some(
      (each) => each.attempt >= first && each.attempt <= last && blamedBy(each).includes(rank),
    );
    const attempts = span(first, last, (attempt) => report.attempts[attempt]);
    const cells = [button(String(rank), null), attempts, host ? node : "", host, gpu, step ?? "", state].map((cell) =>
      element("td", "", cell),
    );
    const row = element("tr", blamed || !["live", "closed"].includes(state) ? "trouble" : "", ...cells);
    row.dataset.rank = rank;
    row.onclick = () => page.toggle(rank);
    byId("ranks").tBodies[0].append(row);
  }
  byId("ranks").classList.toggle("one-attempt", report.attempts.length === 1);
}

// Every word must occur in the name. Quotes around one and a glob's stars do no harm.
function applyFilter() {
  const text = byId("filter").value.trim(),
    words = text.toLowerCase().split(/[\s*"'“”‘’]+/);
  for (const [node, card] of cards) node.hidden = !words.every((word) => card.chart.title.toLowerCase().includes(word));
  for (const section of byId("charts").children) section.hidden = !section.querySelector(".card:not([hidden])");
  byId("no-metric").textContent =
    text && !document.querySelector(".card:not([hidden])") ? `No metric matches “${text}”.` : "";
  redraw();
}

function applyHighlight() {
  const text = byId("pinned").value.trim(),
    ranges = rankRanges(text);
  page.pinned = new Set(
    [...Array(mostRanks).keys()].filter((rank) => ranges.some(([first, last]) => first <= rank && rank <= last)),
  );
  const unknown = (text && !ranges.length) || ranges.some(([, last]) => last >= mostRanks);
  const crowded = page.pinned.size > MAX_DRAWN ? `Only the first ${MAX_DRAWN} are drawn.` : "";
  byId("no-rank").textContent = unknown ? `The ranks are 0 to ${mostRanks - 1}. Give numbers or ranges.` : crowded;
  for (const row of byId("ranks").tBodies[0].rows)
    row.classList.toggle("pinned", page.pinned.has(Number(row.dataset.rank)));
  redraw();
}

byId("filter").oninput = applyFilter;
byId("pinned").oninput = applyHighlight;
byId("colouring").onchange = ({ target }) => {
  page.colouring = target.value;
  redraw();
};
// A finger leaves no other sign that it is done with a tooltip.
for (const kind of ["scroll", "pointerdown"]) addEventListener(kind, () => page.tip([]), true);
addEventListener("keydown", ({ key }) => key === "Escape" && page.tip([]));

compare();
showFacts();
showAccount();
showFindings();
showCards();
showOddRanks();
showRanks();
// This also draws the first cards. Only a change of width matters, and drawing changes the height.
let laidOutFor = null;
new ResizeObserver(([{ contentRect }]) => {
  if (contentRect.width !== laidOutFor) redraw();
  laidOutFor = contentRect.width;
}).observe(byId("charts"));
