// Lays out the cards, and holds what they share. A card is drawn when it comes into sight.

let report = null;
const cards = new Map(); // By their nodes, in the order of the page.

const page = {
  pinned: new Set(),
  colouring: "difference",
  // A served page replaces these two.
  onView() {},
  onDrawn() {},

  host(attempt, number, isNode) {
    return this.hosts[attempt]?.[isNode ? "nodes" : "ranks"].get(number);
  },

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
    return own.length ? new Set(own.flatMap((finding) => finding.ranks)) : null;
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

const sight = new IntersectionObserver(
  (changes) => {
    for (const { target } of changes.filter((change) => change.isIntersecting)) {
      sight.unobserve(target);
      cards.get(target)?.draw();
    }
  },
  { rootMargin: "100px" },
);

function redraw() {
  for (const node of cards.keys()) sight.observe(node);
}

// It can be called again with newer data. Each card then keeps its zoom and its switches.
function show(data) {
  report = data;
  const { attempts, colours, beginnings } = report,
    known = [...report.ranks.map((row) => row.rank), ...report.rosters.map(({ numbers }) => numbers.at(-1))];
  const hosts = attempts
    .map((_, attempt) => rowsOf(attempt).filter((row) => row.host))
    .map((rows) => ({
      ranks: new Map(rows.map((row) => [row.rank, row.host])),
      nodes: new Map(rows.map((row) => [row.node, row.host])),
    }));
  const ranks = known.reduce((most, rank) => Math.max(most, rank + 1), 0);
  Object.assign(page, { attempts, colours, beginnings, hosts, ranks });
  updateCards();
  for (const part of [showFacts, showAccount, showFindings, showOddRanks, showRanks, applyFilter, applyHighlight]) part();
}

function updateCards() {
  const name = ({ section, title, sampled }) => `${section} ${sampled} ${title}`,
    before = [...cards.values()];
  const old = new Map(before.map((card) => [name(card.chart), card]));
  cards.clear();
  for (const chart of report.charts) {
    const card = old.get(name(chart)) ?? new Card(page);
    old.delete(name(chart));
    cards.set(card.node, card.update(chart, report.rosters[chart.roster]));
  }
  const all = [...cards.values()],
    steps = all.find(({ chart }) => chart.section === "Time" && chart.subject === "step");
  const stepTime = steps ? median(steps.shares.low) || 0 : 0;
  for (const card of all) card.compare(stepTime, all.length);
  if (all.length === before.length && all.every((card, index) => card === before[index])) return;
  const sections = [...new Set(report.charts.map((chart) => chart.section))].map((section) => {
    const own = all.filter((card) => card.chart.section === section).map((card) => card.node);
    return element("section", "", element("h2", "", section), element("div", "cards", ...own));
  });
  byId("charts").replaceChildren(...sections);
}

// Brings a card into sight with these ranks highlighted, and zooms in on a place if there is one.
function reveal(card, ranks, place, isStep = card.chart.byStep) {
  if (card.node.hidden) {
    byId("filter").value = "";
    applyFilter();
  }
  for (const rank of ranks.slice(0, MAX_STRONG)) if (!page.pinned.has(rank)) page.toggle(rank);
  if (place !== undefined && isStep === card.chart.byStep) card.focusOn(place);
  // Drawing changes a card's height, so those around it are drawn before the page scrolls.
  const shown = [...cards.values()].filter(({ node }) => !node.hidden),
    index = shown.indexOf(card);
  for (const near of shown.slice(Math.max(index - 4, 0), index + 4)) near.draw();
  requestAnimationFrame(() => {
    card.node.style.scrollMarginTop = `${document.querySelector("nav").offsetHeight + 8}px`;
    card.node.scrollIntoView();
    card.node.focus({ preventScroll: true });
  });
}

// Every word must occur in the name. Quotes around one and a glob's stars do no harm.
function applyFilter() {
  const text = byId("filter").value.trim(),
    words = text.toLowerCase().split(/[\s*"'“”‘’]+/);
  for (const [node, card] of cards) node.hidden = !words.every((word) => card.chart.title.toLowerCase().includes(word));
  for (const section of byId("charts").children) section.hidden = !section.querySelector(".card:not([hidden])");
  byId("no-metric").textContent =
    text && !document.querySelector(".card:not([hidden])") ? `No metric matches “${text}”.` : "";
  page.onView();
  redraw();
}

function applyHighlight() {
  const text = byId("pinned").value.trim(),
    ranges = rankRanges(text);
  page.pinned = new Set(
    [...Array(page.ranks).keys()].filter((rank) => ranges.some(([first, last]) => first <= rank && rank <= last)),
  );
  const unknown = (text && !ranges.length) || ranges.some(([, last]) => last >= page.ranks);
  const crowded = page.pinned.size > MAX_DRAWN ? `Only the first ${MAX_DRAWN} are drawn.` : "";
  byId("no-rank").textContent = unknown ? `The ranks are 0 to ${page.ranks - 1}. Give numbers or ranges.` : crowded;
  for (const row of byId("ranks").tBodies[0].rows)
    row.classList.toggle("pinned", page.pinned.has(Number(row.dataset.rank)));
  page.onView();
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

// On paper every card is in sight, and as wide as a page.
addEventListener("beforeprint", () => {
  document.body.classList.add("paper");
  for (const card of cards.values()) if (!card.node.hidden) card.draw();
});
addEventListener("afterprint", () => document.body.classList.remove("paper"));

show(JSON.parse(byId("data").textContent));
// Only a change of width matters, and drawing changes the height.
let laidOutFor = null;
new ResizeObserver(([{ contentRect }]) => {
  if (contentRect.width !== laidOutFor) redraw();
  laidOutFor = contentRect.width;
}).observe(byId("charts"));
