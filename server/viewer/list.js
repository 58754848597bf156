// The list of episodes, and the controls that filter, sort and page it.

import { NO_EPISODE, WHOLE_LIST, addressOf, go, keyOf, settle, state } from "./address.js";
import { $, count, fill, firstInSight, fixed, h, outcome, say, several, steadily } from "./dom.js";

const FILTERS = ["search", "only", "stop_reason"];
const SCOPES = {
  all: "All",
  said: "Said",
  thought: "Thought",
  called: "Called",
  arguments: "Arguments",
  returned: "Returned",
  prompt: "Prompt",
  task: "Task fields",
};
const NOTHING = { rows: [], total: 0, start: 0, page_size: 1 };
const SHORT_LABEL = 10;

let list = NOTHING;
let marked;
let pendingMove; // A move that waits for the rows around the open episode.
let isTyping = false;

const query = () => Object.fromEntries(Object.keys(WHOLE_LIST).map((name) => [name, state[name]]));
const asked = () => JSON.stringify([state.file, query()]);
const pages = () => Math.max(Math.ceil(list.total / list.page_size), 1);
const chosenRow = () => [...$("rows").children].find((row) => row.dataset.key === keyOf(state));
const indexOf = (key) => list.rows.findIndex((row) => keyOf(row.address) === key);

export const isSearching = () => list.search?.is_done === false;

export async function drawList(get, summary) {
  for (const name of FILTERS) if ($(name).value !== state[name]) $(name).value = state[name];
  for (const header of document.querySelectorAll("th[data-order]")) {
    const direction = state.descending === "true" ? "descending" : "ascending";
    header.ariaSort = header.dataset.order === state.order ? direction : null;
  }
  const hadFocus = $("rows").contains(document.activeElement);
  const isSame = list.asked === asked() && (marked === keyOf(state) || chosenRow() !== undefined);
  if (!isSame || list.version !== summary.version || isSearching()) await loadRows(get, summary, isSame);
  if (!state.run && !state.episode && list.rows.length) settle(list.rows[0].address);
  drawFooter(summary);
  markRow(hadFocus && (document.activeElement === document.body || $("rows").contains(document.activeElement)));
  if (pendingMove !== undefined && (list.rows.length || !isSearching())) {
    const at = indexOf(keyOf(state));
    const row = list.rows[at < 0 ? 0 : at + pendingMove];
    pendingMove = undefined;
    if (row && row !== list.rows[at]) open(row);
  }
}

// The server moves the page along the list if it must, so that the row which is being read stays on it.
async function loadRows(get, summary, isSame) {
  const anchors = () => [chosenRow(), ...$("rows").children];
  const inSight = isSame && list.rows[indexOf(firstInSight($("list"), anchors())?.dataset.key)]?.address;
  const kept = inSight || (/^-?\d+$/.test(state.group) && /^-?\d+$/.test(state.sample) ? addressOf(state) : {});
  const answer = await get("episodes", { ...query(), ...kept });
  if (String(answer.start) !== state.start) settle({ start: answer.start });
  list = { ...answer, asked: asked(), version: summary.version };
  const redraw = () => {
    $("list").classList.toggle(
      "tall",
      list.rows.some(({ task, match }) => match || task.length > SHORT_LABEL),
    );
    fill($("rows"), list.rows.map(listRow));
  };
  drawScopes(list.search);
  if (isSame) return steadily($("list"), anchors(), redraw);
  redraw();
  $("list").scrollTop = 0;
  marked = undefined;
}

function drawScopes(search) {
  const buttons = Object.entries(search ? SCOPES : {})
    .filter(([scope]) => search.counts[scope] || scope === state.within || scope === "all")
    .map(([scope, name]) => {
      const attributes = { type: "button", "aria-pressed": scope === state.within, "data-key": scope };
      const button = h("button", attributes, `${name} `, h("b", count(search.counts[scope] ?? 0)));
      button.onclick = () => go({ within: scope, start: 0 });
      return button;
    });
  fill($("scopes"), buttons);
}

export function clearList() {
  list = NOTHING;
  pendingMove = undefined;
  fill($("rows"));
  drawScopes();
  say($("count"));
  $("previous").disabled = $("next").disabled = true;
}

// Why the list is empty, if it is.
export function emptiness({ count: lines, loading, problem }) {
  if (list.rows.length) return "";
  if (isSearching()) return "Searching…";
  if (loading) return "Reading the file…";
  if (!lines) return problem ? "This run cannot be read." : "Waiting for the first episode.";
  return list.total
    ? `This page is past the end of the list, which has ${several(pages(), "page")}.`
    : "No episode matches these filters.";
}

function drawFooter(summary) {
  const { start, rows, total } = list;
  const more = list.search && (isSearching() || summary.loading) ? " so far…" : "";
  say($("count"), emptiness(summary) || `${count(start + 1)}–${count(start + rows.length)} of ${count(total)}${more}`);
  $("previous").disabled = start === 0;
  $("next").disabled = start + rows.length >= total;
}

function listRow(row) {
  const malformed =
    row.malformed_calls > 0 && h("span.bad", { title: several(row.malformed_calls, "malformed call") }, " !");
  const group = row.group_label ?? row.address.group;
  const element = h(
    "tr",
    { "data-key": keyOf(row.address) },
    h("td.dim", { title: `Group ${group}, sample ${row.sample}` }, h("span.clipped", group), ` / ${row.sample}`),
    h("td.task", { title: row.task }, row.seat && h("span.seat", row.seat), row.task),
    h("td", outcome(row), malformed),
    h("td.number", fixed(row.reward)),
    h("td.number", count(row.turns)),
    h("td.number", count(row.sampled_tokens)),
    row.match && excerpt(row.match),
  );
  element.onclick = () => open(row);
  return element;
}

function excerpt([place, turn, before, text, after]) {
  const where = turn === null || place === "prompt" ? place : `${place} in turn ${turn + 1}`;
  return h(
    "td.excerpt",
    h("span.dim", `${where}: `),
    before.length > 16 ? "…" + before.slice(-16) : before,
    h("mark", text),
    after,
  );
}

// The list is one stop for the Tab key: the chosen row, or else the first.
function markRow(focus) {
  const [chosen, first] = [chosenRow(), $("rows").firstChild];
  for (const row of $("rows").children) {
    row.ariaCurrent = String(row === chosen);
    row.tabIndex = row === (chosen ?? first) ? 0 : -1;
  }
  if (focus) focusList();
  if (marked !== keyOf(state)) chosen?.scrollIntoView({ block: "nearest" });
  marked = keyOf(state);
}

export function focusList() {
  (chosenRow() ?? $("rows").firstChild ?? $("view")).focus({ preventScroll: true });
}

const open = (row) => go({ ...NO_EPISODE, ...row.address });
const relist = (changes) => go({ ...NO_EPISODE, start: 0, ...changes });

export function turnPage(direction) {
  if ($(direction > 0 ? "next" : "previous").disabled) return;
  const start = list.start + direction * list.page_size;
  relist({ start: start < list.total ? Math.max(start, 0) : (pages() - 1) * list.page_size });
}

// Opens the episode that many rows from the open one, or the first if the list lacks the open one.
export function move(direction) {
  const at = list.asked === asked() ? indexOf(keyOf(state)) : -1;
  if (at >= 0 && list.rows[at + direction]) return direction && open(list.rows[at + direction]);
  if (at >= 0 && $(direction > 0 ? "next" : "previous").disabled) return;
  [pendingMove, list.asked] = [direction, undefined];
  go({ start: at < 0 ? state.start : Math.max(list.start + (direction * list.page_size) / 2, 0) }, { replace: true });
}

// A search leaves the open episode open, and is one step back however many letters it has.
$("search").oninput = () => {
  const search = $("search").value;
  go({ search, start: 0, ...(search === "" && { within: WHOLE_LIST.within }) }, { replace: isTyping });
  isTyping = true;
};
$("search").onblur = () => void (isTyping = false);
addEventListener("hashchange", $("search").onblur);
for (const name of FILTERS.slice(1)) $(name).oninput = () => relist({ [name]: $(name).value });
for (const header of document.querySelectorAll("th[data-order]")) {
  const { order } = header.dataset;
  header.onclick = () => relist({ order, descending: state.order === order && state.descending !== "true" });
}
$("filters").onsubmit = (event) => event.preventDefault();
$("previous").onclick = () => turnPage(-1);
$("next").onclick = () => turnPage(1);
