// Two runs or two steps: what changed in behaviour, every task that got better or worse, and one task's episodes.

import { NO_EPISODE, WHOLE_LIST, go, link, state } from "./address.js";
import { $, count, fill, fixed, h, pairs, percent, signed, titleOf } from "./dom.js";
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

function rewards({ first, second, reward, shared_tasks }, runs) {
  const both = (pick, format) => [first, second].map((each) => (pick(each) === undefined ? "–" : format(pick(each))));
  const { mean, low, high } = reward?.difference ?? {};
  const facts = [
    ["episodes", both(({ episodes }) => episodes, count).join(" → ")],
    ["validation", runs.some(({ phase }) => phase === "validation") && "only its saved episodes"],
    ["reward", both(({ reward }) => reward?.mean, fixed).join(" → ")],
    ["errors", first.errors + second.errors > 0 && both(({ errors }) => errors, count).join(" → ")],
    [
      `on ${count(shared_tasks)} shared tasks`,
      reward && [
        signed(mean),
        low !== null && h("span.dim", { title: "95% interval" }, ` [${signed(low)}, ${signed(high)}]`),
      ],
    ],
  ];
  return h("dl.facts", pairs(facts));
}

function behaviour({ behaviour: { episodes, changes }, first: before, second: after }, first, second) {
  const row = ({ kind, text, within, reward_with, reward_without, advantage, may_be_chance, ...shares }) => {
    const file = second.training ?? (shares.second > shares.first ? second : first).name;
    const bars = [shares.first, shares.second].map((share) => {
      const bar = h("span");
      bar.style.width = `${100 * share}%`;
      return bar;
    });
    const shown = kind !== "phrase" && /[(=]$/.test(text) ? text + "…)" : text;
    const favoured = advantage === null || fixed(advantage) === "0.00" ? "" : advantage > 0 ? ".good" : ".bad";
    return h(
      "tr",
      h("td.dim", kind === "phrase" ? within : kind),
      h(
        "td.task",
        h("a", { href: link({ file, search: text, within }), title: shown }, shown),
        may_be_chance && h("span.dim", " may be chance"),
      ),
      h("td.number", `${percent(shares.first)} → ${percent(shares.second)}`),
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
    h("th.number", "Reward with"),
    h("th.number", "without"),
    h("th.number", { title: "In groups where some episodes have it and some do not" }, "Advantage"),
  );
  const isSample = episodes[0] < before.episodes || episodes[1] < after.episodes;
  const about = [
    isSample && `From ${count(episodes[0])} and ${count(episodes[1])} of the episodes.`,
    "Training favours what has an advantage above 0.",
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
