// Two runs or two steps: what changed in behaviour, every task that got better or worse, and one task's episodes.

import { NO_EPISODE, WHOLE_LIST, go, link, state } from "./address.js";
import { $, count, fill, fixed, h, pairs, percent, several, signed, titleOf } from "./dom.js";
import { columnsView } from "./episode.js";

let known = {}; // The latest comparison. It takes long to make, so it does not follow a live run.
let drawnPart;

// Returns what is wrong with either run, if anything is.
export async function drawComparison(get, first, second) {
  const asked = JSON.stringify([first.name, second.name]);
  if (known.asked !== asked) {
    if (!$("overview").firstChild) fill($("overview"), h("p.empty", "Reading both runs…"));
    const answer = await get("compare", { against: first.name });
    if (!answer) return;
    known = { ...answer, asked };
  }
  const { comparison, problem } = known;
  const names = [first, second].map(titleOf);
  const links = [first, second].map(({ name }, index) => h("a", { href: link({ file: name }) }, names[index]));
  fill($("summary"), pairs([["comparing", [links[0], " → ", links[1]]]]));
  if (state.task) await drawTask(get, comparison, first, names);
  else
    fill($("overview"), rewards(comparison, [first, second]), behaviour(comparison, first, second), tasks(comparison));
  return problem;
}

export const forgetComparison = () => (known = {});

function rewards({ first, second, reward, win_rate, shared_tasks }, runs) {
  const scored = (text, left_out) => text + (left_out ? ` (${count(left_out)} not scored)` : "");
  const both = (name, format) =>
    [first[name], second[name]].map((each) => (each ? scored(format(each.mean), each.left_out) : "–")).join(" → ");
  const paired = ({ difference: { mean, low, high }, verdict }, format) => {
    const tag = low > 0 || high < 0 ? "span" : "span.dim";
    const interval = low === null ? "" : ` [${format(low)}, ${format(high)}]`;
    return h(tag, { title: "With its 95% interval" }, `${format(mean)}${interval}: ${verdict}`);
  };
  const points = (share) => (share > 0 ? "+" : "") + percent(share);
  const shared = `on ${several(shared_tasks, "shared task")}`;
  const lines = [
    [
      ["episodes", `${count(first.episodes)} → ${count(second.episodes)}`],
      ["validation", runs.some(({ phase }) => phase === "validation") && "only its saved episodes"],
      ["errors", first.errors + second.errors > 0 && `${count(first.errors)} → ${count(second.errors)}`],
    ],
    [
      ["reward", both("reward", fixed)],
      [shared, reward && paired(reward, signed)],
    ],
    [
      ["win rate", (first.win_rate || second.win_rate) && both("win_rate", percent)],
      [shared, win_rate && paired(win_rate, points)],
    ],
  ];
  return lines.map((facts) => h("dl.facts", pairs(facts)));
}

function behaviour({ behaviour: { episodes, changes }, first: before, second: after }, first, second) {
  const row = ({ kind, text, within, reward_with, reward_without, advantage, may_be_chance, ...change }) => {
    const file = second.training ?? (change.second > change.first ? second : first).name;
    const bars = [change.first, change.second].map((share) => {
      const bar = h("span");
      bar.style.width = `${100 * share}%`;
      return bar;
    });
    const shown = kind !== "phrase" && /[(=]$/.test(text) ? text + "…)" : text;
    const favoured = !change.advantage_is_clear ? ".dim" : advantage > 0 ? ".good" : ".bad";
    return h(
      "tr",
      h("td.dim", kind === "phrase" ? within : kind),
      h(
        "td.task",
        h("a", { href: link({ file, search: text, within }), title: shown }, shown),
        may_be_chance && h("span.dim", " may be chance"),
      ),
      h("td.number", `${percent(change.first)} → ${percent(change.second)}`),
      h("td", h(".bars", bars)),
      h("td.number", fixed(reward_with)),
      h("td.number", fixed(reward_without)),
      h(`td.number${favoured}`, signed(advantage)),
    );
  };
  const head = h(
    "tr",
    h("th", { colspan: 2 }, "Tool, argument or phrase"),
    h("th", { colspan: 2 }, "Share of episodes"),
    h("th.number", { title: "In the run where it is commoner" }, "Reward with"),
    h("th.number", "without"),
    h("th.number", { title: "In groups where some episodes have it and some do not" }, "Advantage"),
  );
  const isSample = episodes[0] < before.episodes || episodes[1] < after.episodes;
  const about = [
    isSample && `From ${count(episodes[0])} and ${count(episodes[1])} of the episodes.`,
    "Training favours what has a green advantage. A grey one may be chance.",
    second.training ? "A link shows the share at each step." : "A link lists the episodes.",
  ];
  return h(
    "section.behaviour",
    h("h3", "What changed in behaviour ", h("span.dim", changes.length > 0 && about.filter(Boolean).join(" "))),
    changes.length
      ? h("table", h("thead", head), h("tbody", changes.map(row)))
      : h("p.dim", "No tool, argument or phrase moved by more than chance."),
  );
}

function tasks({ reward, largest_gains, largest_losses, tied, undecided }) {
  if (!reward) return h("p.dim", "The two share no scored task, so no task can be called better or worse.");
  const table = (title, changes) => {
    const rows = changes.map(({ task_id, task, first, second }) =>
      h(
        "tr",
        h("td.task", h("a", { href: link({ ...state, task: task_id }), title: task.label }, task.label)),
        h("td.number", `${fixed(first)} → ${fixed(second)}`),
      ),
    );
    return h("section", h("h3", `${title} on ${count(changes.length)}`), h("table", h("tbody", rows)));
  };
  const rest = `Tied on ${count(tied)}.` + (undecided ? ` Undecided, because of errors, on ${count(undecided)}.` : "");
  return h(".changes", table("Better", largest_gains), table("Worse", largest_losses), h("p.dim", rest));
}

async function drawTask(get, { largest_gains, largest_losses }, first, names) {
  if (drawnPart === state.part && $("overview").querySelector(".group")) return;
  const columns = await get("compare/task", { against: first.name, task: state.task, part: state.part });
  const change = [...largest_gains, ...largest_losses].find(({ task_id }) => task_id === state.task);
  const view = columnsView(
    ({ file, row }) => `${names[+(file !== first.name)]}, sample ${row.sample}`,
    ({ file }) => file !== first.name,
    ({ file, row }) => go({ ...NO_EPISODE, ...WHOLE_LIST, file, ...row.address, against: "", task: "" }),
  );
  const back = h("a", { href: link({ ...state, task: "", part: "" }) }, "‹ All changes");
  $("overview").replaceChildren(h("h2", back, " ", change?.task.label ?? state.task), view);
  view.draw(columns);
  drawnPart = state.part;
}
