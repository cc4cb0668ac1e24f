// All of the page but its charts: the job's state, the findings, the account, the odd ranks and the table of ranks.

const byId = (id) => document.getElementById(id);
const SHOWN = 5; // Of findings, of odd ranks, and of one rank's notes. The rest unfold.
const rowsOf = (attempt) => report.ranks.filter((row) => row.first <= attempt && attempt <= row.last);

// A part that has not changed is left alone, so that it keeps its selection. What was unfolded stays so.
function fill(node, children) {
  const fresh = element("div", "", ...children),
    old = node.querySelectorAll("details");
  fresh.querySelectorAll("details").forEach((each, index) => (each.open = old[index]?.open ?? each.open));
  if (fresh.innerHTML !== node.innerHTML) node.replaceChildren(...fresh.childNodes);
}

function folded(nodes) {
  const later = nodes.slice(SHOWN);
  if (!later.length) return nodes;
  return [
    ...nodes.slice(0, SHOWN),
    element("details", "", element("summary", "", `${whole(later.length)} more`), ...later),
  ];
}

function showFacts() {
  const last = report.attempts.length - 1,
    when = (seconds) => new Date(seconds * 1000).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "short" });
  const facts = [
    plural(rowsOf(last).length, "rank"),
    plural(page.hosts[last].nodes.size, "node"),
    plural(cards.size, "metric"),
  ];
  if (last) facts.splice(0, 2, `${plural(last + 1, "attempt")}, the last with ${facts[0]} on ${facts[1]}`);
  document.title = byId("run").textContent = report.name || report.run;
  const times = [`started ${when(report.started)}`, `as of ${when(report.written)}`];
  byId("facts").textContent = [...facts, ...times, ...(report.name ? [`run ${report.run}`] : [])].join(" · ");
  const step = report.step === null ? "" : ` at step ${whole(report.step)}`;
  Object.assign(byId("state"), { textContent: report.state + step, className: report.state });
}

function showAccount() {
  byId("account").hidden = !report.account;
  if (!report.account) return;
  const { sentence, parts, functions, lines } = report.account,
    [bar, legend] = [element("div", "bar"), element("div", "legend")];
  parts.forEach(([name, time, share], index) => {
    if (time === "not seen") legend.append(element("span", "", `${name} not seen`));
    if (share < 0.0005) return;
    const [piece, square] = [element("span"), element("i")];
    piece.style.flexGrow = share;
    piece.style.background = square.style.background = name === "other" ? "#999" : report.colours[index];
    bar.append(piece);
    legend.append(element("span", "", square, `${name} ${time} (${Math.round(100 * share)}%)`));
  });
  const [goodput, ...more] = lines;
  fill(byId("account"), [
    element("strong", "", sentence),
    bar,
    legend,
    ...(functions.length ? [element("p", "note", "Outside compute, the mean rank's time went to:")] : []),
    ...functions.map((line) => element("p", "function", line)),
    element("details", "", element("summary", "", goodput), ...more.map((line) => element("p", "", line))),
  ]);
}

// In a tracker's frame, following a link would leave the page.
function link(text, onclick) {
  const made = Object.assign(element("a", "", text), { href: "#" });
  made.onclick = (event) => {
    event.preventDefault();
    onclick();
  };
  return made;
}

function chartOf({ kind, key, phase }) {
  const part = { input_bound: "data", host_bound: "other" }[kind] ?? phase,
    isOfTime = ["straggler", "imbalance", "heavy_stage", "input_bound", "host_bound", "slowdown", "stall"].includes(kind);
  const all = [...cards.values()],
    titles = [key, ...(isOfTime ? [`time/${part}_ms`, "time/step_ms"] : [])];
  return titles.map((title) => all.find(({ chart }) => chart.title === title)).find(Boolean) ?? all[0];
}

function findingLink(finding) {
  const card = chartOf(finding),
    step = finding.since_step ?? finding.step;
  if (!card) return [];
  const byStep = card.chart.byStep && step !== null;
  const go = () => reveal(card, finding.ranks, byStep ? step : finding.time - report.started, byStep);
  return [" ", link(`${card.chart.title}${byStep ? ` at step ${whole(step)}` : ""}`, go)];
}

// The sentences come first, and then the stacks, which begin at the first line that is indented or leads to one.
function findingNode(finding) {
  const { title, text, time, attempt, until_step: until } = finding,
    lines = text.split("\n");
  const stack = lines.findIndex((line, index) => index && (/^\s/.test(line) || line.startsWith("Traceback")));
  const sentences = (stack < 0 ? lines : lines.slice(0, stack)).map((line) => element("p", "", line));
  const after = element("span", "note", ` ${duration(Math.round(time - report.started))} into the run${page.during(attempt)}`);
  const isPast = until !== null || attempt < report.attempts.length - 1;
  const node = element("div", isPast ? "finding past" : "finding", element("strong", "", title), after);
  node.append(...findingLink(finding), ...sentences);
  if (stack > 0) node.append(Object.assign(element("pre", "", lines.slice(stack).join("\n")), { tabIndex: 0 }));
  return node;
}

// What has ended the job or holds it comes before the account, and the other findings after it.
function showFindings() {
  const decides = (each) => each.decisive && each.attempt === report.attempts.length - 1;
  const notes = cards.size ? report.notes : ["Nothing has been logged.", ...report.notes];
  fill(byId("verdict"), folded(report.findings.filter(decides).map(findingNode)));
  fill(byId("findings"), [
    ...folded(report.findings.filter((each) => !decides(each)).map(findingNode)),
    ...notes.map((note) => element("p", "note", note)),
  ]);
}

// Ranks that a finding blames come first, and then those with the most notes.
function showOddRanks() {
  const groups = new Map(),
    blamed = new Set(report.findings.flatMap((finding) => finding.ranks));
  for (const card of cards.values()) {
    for (const note of card.notes) {
      const who = card.who(note.member, note.attempt) + page.during(note.attempt),
        ranks = card.roster.nodes ? [] : [card.roster.numbers[note.member]];
      if (!groups.has(who)) groups.set(who, { who, links: [], blamed: blamed.has(ranks[0]) });
      groups.get(who).links.push(link(`${card.chart.title} ${note.text}`, () => reveal(card, ranks)));
    }
  }
  const rows = [...groups.values()]
    .sort((a, b) => b.blamed - a.blamed || b.links.length - a.links.length)
    .map(({ who, links }) => element("div", "row", element("strong", "", who), ...folded(links)));
  fill(byId("odd"), [element("h2", "", "Odd ranks"), ...folded(rows)]);
  byId("odd").hidden = !groups.size;
}

function showRanks() {
  const rows = report.ranks.map(({ rank, first, last, node, host, gpu, step, state }) => {
    const blamed = report.findings.some(
      (each) => each.attempt >= first && each.attempt <= last && each.ranks.includes(rank),
    );
    const attempts = span(first, last, (attempt) => report.attempts[attempt]);
    const cells = [button(String(rank), null), attempts, host ? node : "", host, gpu, step ?? "", state];
    const row = element("tr", "", ...cells.map((cell) => element("td", "", cell)));
    row.classList.toggle("trouble", blamed || !["live", "closed"].includes(state));
    row.classList.toggle("pinned", page.pinned.has(rank));
    row.dataset.rank = rank;
    row.onclick = () => page.toggle(rank);
    return row;
  });
  fill(byId("ranks").tBodies[0], rows);
  byId("ranks").classList.toggle("one-attempt", report.attempts.length === 1);
}
