// The open episode. What is on screen is always the episode that the address names, or says why it is not there.

import { NO_EPISODE, WHOLE_LIST, addressOf, go, keyOf, state } from "./address.js";
import { $, fill, h } from "./dom.js";
import { columnsView, conversationView, heading } from "./episode.js";
import { emptiness } from "./list.js";
import { currentTurn, drawOutline, scrollToTurn, stepMatch } from "./outline.js";
import { tokensView } from "./tokens.js";
import { drawTree } from "./tree.js";

const ALWAYS = { conversation: 1, tokens: 1, group: 1 };

// Which episode is on screen, what its view was drawn from, and how many episodes that view had.
let shown = {};
let branchEnd = new Map();

const wanted = () => JSON.stringify([state.file, keyOf(state)]);

export async function drawEpisode(get, summary, run, runs) {
  if (state.episode) return close("This older link names a line of the file, which may hold another episode by now.");
  if (!state.run) return close(emptiness(summary));
  if (!state.group || !state.sample) return close("This link was cut short: it names no group or no sample.");
  const ask = (path, query) => get(path, { ...addressOf(state), search: state.search, within: state.within, ...query });
  $("view").ariaBusy = String(shown.episode !== wanted());
  const standing = await ask("standing");
  if (!standing.row && !standing.loading) {
    // Its file may have been moved aside, and the name given to another run.
    const moved = run.run_id !== state.run && runs.find(({ run_id }) => run_id === state.run);
    return moved ? go({ file: moved.name }, { replace: true }) : close(gone());
  }
  if (!standing.row) return shown.episode === wanted() ? undefined : close("Reading the file…");

  const steps = new Map(
    runs
      .filter(({ training, phase }) => run.phase === "validation" && phase === run.phase && training === run.training)
      .map(({ name, step }) => [name, step]),
  );
  const sizes = { ...ALWAYS, group: standing.group, seats: standing.seats, steps: steps.size };
  const view = sizes[state.view] > 0 ? state.view : "conversation";
  const place = JSON.stringify([wanted(), view, state.turn, state.part]);
  const marks = view === "tokens" ? [] : [state.search, state.within];
  const drawn = JSON.stringify([place, standing.bytes, standing.row.reward, marks]);
  const frame = () => (fill($("heading"), heading(standing, run.step)), drawTabs(sizes, view));
  const isNew = shown.drawn !== drawn;
  if (isNew || shown.size !== sizes[view]) {
    $("view").ariaBusy = "true";
    // Where only the marks of a search have changed, the reader stays where they were.
    const before = shown.place === place && { ...shown, scroll: [$("view").scrollLeft, $("view").scrollTop] };
    if (isNew) shown = before ? { ...before, drawn: undefined } : {};
    if (view === "tokens" && !$("view").querySelector(".tokens")) {
      frame();
      show(h("p.empty", "Loading the tokens…"));
    }
    if (view === "conversation" || view === "tokens") await drawBranch(ask, view, before);
    else
      drawColumns(await ask(`episode/${view}`, { training: run.training ?? "", part: state.part }), view, steps, isNew);
    if (isNew && before) $("view").scrollTo(...before.scroll);
    shown = { episode: wanted(), place, drawn, size: sizes[view] };
  }
  frame();
  $("view").ariaBusy = "false";
}

// After a failure, only what the address names may stay.
export function clearOtherEpisode() {
  if (shown.episode !== wanted()) close("");
  $("view").ariaBusy = "false";
}

async function drawBranch(ask, view, before) {
  // A search chooses the branch only of an episode that is being opened.
  const through = state.turn ? state.turn - 1 : before || state.at ? branchEnd.get(wanted()) : undefined;
  const [episode, tokens] = await Promise.all([
    ask("episode", { turn: through ?? "" }),
    view === "tokens" && ask("episode/tokens"),
  ]);
  branchEnd = new Map([[wanted(), episode.line.at(-1)]]);
  drawTree(episode, wanted());
  drawOutline(episode);
  show(tokens ? tokensView(tokens, episode) : conversationView(episode));
  if (before) return;
  if (state.at || state.turn) scrollToTurn(+(state.at || state.turn));
  else stepMatch(1, "nearest");
}

function drawColumns(columns, view, steps, isNew) {
  const titles = {
    group: ({ row }) => `Sample ${row.sample}`,
    seats: ({ row }) => (row.seat ? `Seat ${row.seat}` : "Main seat"),
    steps: ({ file }) => `Step ${steps.get(file)}`,
  };
  const isCurrent = ({ file, row }) => file === state.file && keyOf(row.address) === keyOf(state);
  const open = ({ file, row }) =>
    go({ ...NO_EPISODE, ...(file !== state.file && WHOLE_LIST), file, ...row.address, view: "conversation" });
  drawTree();
  drawOutline();
  if (isNew) show(columnsView(titles[view], isCurrent, open));
  $("view").firstChild.draw(columns);
  if (!isNew) return;
  $("view").querySelector("[aria-current=true]")?.scrollIntoView({ block: "nearest", inline: "nearest" });
  $("view").scrollTop = 0;
}

function drawTabs(sizes, view) {
  for (const tab of $("tabs").children) {
    tab.hidden = !sizes[tab.dataset.view];
    tab.ariaSelected = String(tab.dataset.view === view);
  }
}

function show(content) {
  if ($("view").contains(document.activeElement)) $("view").focus({ preventScroll: true });
  $("view").replaceChildren(content);
  $("view").scrollTo(0, 0);
}

function close(reason) {
  shown = {};
  fill($("heading"));
  drawTabs(ALWAYS, state.view);
  drawTree();
  drawOutline();
  if ($("view").textContent !== reason) show(h("p.empty", reason));
  $("view").ariaBusy = "false";
}

function gone() {
  const { file, run, group, sample, seat } = state;
  const episode = `group ${group}, sample ${sample}${seat && `, seat ${seat}`} of run ${run}`;
  return `This episode is gone: ${file} has no ${episode}. If that run plays it again, it will appear here.`;
}

for (const tab of $("tabs").children) {
  tab.onclick = () => go({ view: tab.dataset.view, part: "", at: (currentTurn() ?? state.at) || "" });
}
