// The page's state, which lives in the address so that a view can be linked to, and the list and keys that change it.

import { count, fixed, h, outcome, pairs, percent, several } from "./dom.js";
import { conversationView, groupView, heading } from "./episode.js";
import { tokensView } from "./tokens.js";

const $ = (id) => document.getElementById(id);
const FILTERS = ["search", "only", "stop_reason"];
const DEFAULTS = { file: "", search: "", only: "", stop_reason: "", order: "episode", descending: "false", page: "0" };
const VIEWS = ["conversation", "tokens", "group"];
const POLL_MILLISECONDS = 400;

let state;
let relisting;
let list = { rows: [], total: 0, page_size: 1 };
const requests = {};

// A newer request on the same channel cancels the older, so a slow reply never replaces a later one.
async function get(channel, path, query = {}) {
  requests[channel]?.abort();
  const { signal } = (requests[channel] = new AbortController());
  const response = await fetch(`api/${path}?${new URLSearchParams({ file: state.file, ...query })}`, { signal });
  const body = await response.json();
  if (!response.ok) throw new Error(body.error ?? "The address holds a setting that the viewer does not know.");
  return body;
}

function showProblem(text) {
  $("problem").hidden = !text;
  $("problem").textContent = text;
}

function change(changes) {
  Object.assign(state, changes);
  const changed = Object.entries(state).filter(([name, value]) => value !== "" && String(value) !== DEFAULTS[name]);
  history.replaceState(null, "", "#" + new URLSearchParams(changed));
}

async function start() {
  state = { ...DEFAULTS, episode: "", view: VIEWS[0], ...Object.fromEntries(new URLSearchParams(location.hash.slice(1))) };
  const files = await get("files", "files");
  if (!files.includes(state.file)) change({ file: files[0] });
  if (!VIEWS.includes(state.view)) change({ view: VIEWS[0] });
  $("file").replaceChildren(...files.map((name) => new Option(name, name)));
  for (const name of ["file", ...FILTERS]) $(name).value = state[name];
  document.title = `${state.file} – tokengym`;
  closeEpisode();
  await follow(state);
}

// Keeps the list current while the server reads the file, until another `start` replaces the state.
async function follow(followed) {
  for (let refresh = true; state === followed; refresh = false) {
    const summary = await get("summary", "summary", { refresh });
    showSummary(summary);
    await relisting;
    await loadList().catch(unlessCancelled);
    const wanted = state.episode === "" ? list.rows[0]?.number : +state.episode;
    const isOpen = $("heading").hasChildNodes() || $("view").ariaBusy === "true";
    if (!isOpen && (wanted < summary.count || !summary.loading)) select(wanted);
    if (!summary.loading) return;
    await new Promise((resolve) => setTimeout(resolve, POLL_MILLISECONDS));
  }
}

function unlessCancelled(error) {
  if (error.name !== "AbortError") throw error;
}

function showSummary({ loading, count: episodes, problem, report }) {
  const interval = (estimate, format) =>
    estimate && [format(estimate.mean), estimate.low !== null && h("span.dim", { title: "95% interval" }, ` [${format(estimate.low)}, ${format(estimate.high)}]`)];
  const facts = report && [
    ["reward", interval(report.reward, fixed)],
    ["win rate", interval(report.win_rate, percent)],
    ["errors", count(report.errors)],
    ["model", report.models.map((name) => name.split("/").at(-1)).join(", ")],
  ];
  $("summary").replaceChildren(...pairs([["episodes", count(episodes) + (loading ? " so far…" : "")], ...(facts ?? [])]));
  showProblem(problem && `${problem} The episodes before it are shown.`);
}

async function loadList() {
  list = await get("list", "episodes", Object.fromEntries(Object.keys(DEFAULTS).map((name) => [name, state[name]])));
  const hadFocus = $("rows").contains(document.activeElement);
  $("rows").replaceChildren(...list.rows.map(listRow));
  const first = state.page * list.page_size;
  $("count").textContent = list.rows.length
    ? `${count(first + 1)}–${count(first + list.rows.length)} of ${count(list.total)}`
    : "No episode matches.";
  $("previous").disabled = first === 0;
  $("next").disabled = first + list.page_size >= list.total;
  for (const header of document.querySelectorAll("th[data-order]")) {
    const direction = state.descending === "true" ? "descending" : "ascending";
    header.ariaSort = header.dataset.order === state.order ? direction : null;
  }
  markRow(hadFocus);
}

function listRow(row) {
  const malformed = row.malformed_calls > 0 && h("span.bad", { title: several(row.malformed_calls, "malformed call") }, " !");
  const element = h(
    "tr",
    { "data-number": row.number },
    h("td.dim", `${row.group} / ${row.sample}`),
    h("td.task", { title: row.task }, row.task),
    h("td", outcome(row), malformed),
    h("td.number", fixed(row.reward)),
    h("td.number", count(row.turns)),
    h("td.number", count(row.sampled_tokens)),
  );
  element.onclick = () => select(row.number);
  return element;
}

// The list is one stop for the Tab key: the chosen row, or else the first.
function markRow(focus) {
  const rows = [...$("rows").children];
  const chosen = rows.find((row) => row.dataset.number === String(state.episode));
  for (const row of rows) {
    row.ariaCurrent = String(row === chosen);
    row.tabIndex = row === (chosen ?? rows[0]) ? 0 : -1;
  }
  if (focus) (chosen ?? rows[0])?.focus({ preventScroll: true });
  return chosen;
}

async function select(number, view = state.view) {
  change({ episode: number ?? "", view });
  markRow($("rows").contains(document.activeElement))?.scrollIntoView({ block: "nearest" });
  for (const tab of $("tabs").children) tab.ariaSelected = String(tab.dataset.view === view);
  if (number === undefined) {
    return closeEpisode(h("p.empty", "No episode matches these filters."));
  }
  $("view").ariaBusy = "true";
  const episode = await get("episode", `episodes/${number}`);
  $("heading").replaceChildren(...heading(episode));
  let content;
  if (view === "tokens") {
    if (!$("view").querySelector(".tokens")) $("view").replaceChildren(h("p.empty", "Loading the tokenizer…"));
    content = tokensView(await get("episode", `episodes/${number}/tokens`), episode);
  } else if (view === "group") {
    content = groupView(await get("episode", `episodes/${number}/group`), number, (other) => select(other, VIEWS[0]));
  } else {
    content = conversationView(episode);
  }
  $("view").replaceChildren(content);
  $("view").ariaBusy = "false";
  content.querySelector("[aria-current=true]")?.scrollIntoView({ block: "nearest", inline: "nearest" });
  $("view").scrollTop = 0;
}

function closeEpisode(...instead) {
  requests.episode?.abort();
  $("heading").replaceChildren();
  $("view").replaceChildren(...instead);
  $("view").ariaBusy = "false";
}

async function relist(changes, at = 0) {
  change({ page: 0, ...changes });
  const loading = loadList();
  relisting = loading.catch(() => {});
  await loading;
  await select(list.rows.at(at)?.number);
}

function turnPage(direction, at = 0) {
  if (!$(direction > 0 ? "next" : "previous").disabled) relist({ page: +state.page + direction }, at);
}

function move(direction) {
  const at = list.rows.findIndex((row) => row.number === +state.episode);
  const row = list.rows[at < 0 ? 0 : at + direction];
  if (row) select(row.number);
  else turnPage(direction, direction > 0 ? 0 : -1);
}

const showView = (view) => select(state.episode === "" ? undefined : +state.episode, view);

function switchTheme() {
  const dark = (localStorage.theme ?? (matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "")) === "dark";
  document.documentElement.style.colorScheme = localStorage.theme = dark ? "light" : "dark";
}

function actionFor({ key, target, shiftKey }) {
  if (target.matches("input, select")) return (key === "Escape" || (key === "Enter" && target.id === "search")) && (() => markRow(true));
  const arrows = !target.closest("main");
  const step = $("view").firstChild?.step;
  return {
    j: () => move(1),
    k: () => move(-1),
    ArrowDown: arrows && (() => move(1)),
    ArrowUp: arrows && (() => move(-1)),
    ArrowRight: step && (() => step(1, shiftKey)),
    ArrowLeft: step && (() => step(-1, shiftKey)),
    "]": () => turnPage(1),
    "[": () => turnPage(-1),
    "/": () => $("search").select(),
    "?": () => $("help").showModal(),
    t: switchTheme,
    ...Object.fromEntries(VIEWS.map((view, index) => [index + 1, () => showView(view)])),
  }[key];
}

addEventListener("keydown", (event) => {
  const action = !(event.ctrlKey || event.metaKey || event.altKey || $("help").open) && actionFor(event);
  if (!action) return;
  event.preventDefault();
  action();
});
addEventListener("unhandledrejection", (event) => {
  event.preventDefault();
  if (event.reason.name === "AbortError") return;
  const unreachable = event.reason instanceof TypeError && /fetch|load/i.test(event.reason.message);
  showProblem(unreachable ? "The viewer's server does not answer. Run `tokengym view` again." : event.reason.message);
});
addEventListener("hashchange", start);

for (const name of FILTERS) $(name).oninput = () => relist({ [name]: $(name).value });
for (const tab of $("tabs").children) tab.onclick = () => showView(tab.dataset.view);
for (const header of document.querySelectorAll("th[data-order]")) {
  const { order } = header.dataset;
  header.onclick = () => relist({ order, descending: String(state.order === order && state.descending !== "true") });
}
$("filters").onsubmit = (event) => event.preventDefault();
$("file").onchange = () => {
  change({ file: $("file").value, page: 0, episode: "" });
  start();
};
$("previous").onclick = () => turnPage(-1);
$("next").onclick = () => turnPage(1);
$("theme").onclick = switchTheme;
$("show-help").onclick = () => $("help").showModal();
document.documentElement.style.colorScheme = localStorage.theme ?? "";
start();
