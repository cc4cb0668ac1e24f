// Only in a served page: follows the job, fetches the detail of a zoom, and keeps the view in the address.

const POLL = 1000,
  SETTLING = 150;
let { version } = byId("data").dataset;

async function poll() {
  const answer = await fetch(`data?${new URLSearchParams({ version })}`);
  // A resumed job's journal may have been moved to the run that it continues.
  if (answer.status === 404) return location.replace(`../../${location.hash}`);
  if (!answer.ok) throw new Error(await answer.text());
  if (answer.status === 204) return;
  const data = await answer.json();
  version = answer.headers.get("X-Version");
  show(data);
  restoreZooms();
}

async function follow() {
  try {
    if (!document.hidden) await poll();
    byId("offline").textContent = "";
  } catch (error) {
    const why = error instanceof TypeError ? "The server does not answer." : error.message;
    byId("offline").textContent = `This page is out of date. ${why}`;
  }
  setTimeout(follow, POLL);
}

// A card asks for one detail at a time, and then for the latest that it wants.
async function fetchDetail(card) {
  if (card.fetching) return;
  card.fetching = true;
  await new Promise((resume) => setTimeout(resume, SETTLING));
  const wanted = card.wantedDetail();
  try {
    if (!wanted) return;
    const { title, section, byStep } = card.chart,
      [from, to] = card.view;
    const query = new URLSearchParams({ title, section, from, to, axis: byStep ? "step" : "time" });
    const answer = await fetch(`detail?${query}`);
    card.setDetail(wanted, answer.ok ? await answer.json() : null);
  } catch {
    return; // The poll says that the server is gone, and its next answer makes the card ask again.
  } finally {
    card.fetching = false;
  }
  if (card.wantedDetail()) fetchDetail(card);
}

const opened = new URLSearchParams(location.hash.slice(1));
// Those of charts that have no values yet wait here.
let awaitedZooms = opened.getAll("zoom");

function restoreZooms() {
  awaitedZooms = awaitedZooms.filter((text) => {
    const [, title, from, to] = text.match(/^(.*):(.+):(.+)$/s) ?? [],
      card = [...cards.values()].find(({ chart }) => chart.title === title);
    if (card && Number(from) < Number(to)) card.setView([Number(from), Number(to)]);
    return title && !card;
  });
}

function writeAddress() {
  const zooms = [...cards.values()].filter((card) => card.zoomed).map((card) => [card.chart.title, ...card.view].join(":"));
  const parts = [
    ["filter", byId("filter").value],
    ["ranks", byId("pinned").value],
    ...[...zooms, ...awaitedZooms].map((zoom) => ["zoom", zoom]),
  ];
  history.replaceState(null, "", `#${new URLSearchParams(parts.filter(([, value]) => value))}`);
}

[byId("filter").value, byId("pinned").value] = [opened.get("filter"), opened.get("ranks")];
restoreZooms();
applyFilter();
applyHighlight();
Object.assign(page, { onView: writeAddress, onDrawn: (card) => card.wantedDetail() && fetchDetail(card) });
addEventListener("hashchange", () => location.reload());
byId("runs").hidden = false;
setTimeout(follow, POLL);
