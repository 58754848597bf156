// A training run as a whole: curves by step, a search's share at each step, and each task across the validations.

import { NO_EPISODE, WHOLE_LIST, go, link, state } from "./address.js";
import { chart } from "./chart.js";
import { forgetComparison } from "./compare.js";
import { $, count, fill, fixed, h, pairs, percent, several, titleOf } from "./dom.js";

const PLACES = {
  all: "Anywhere",
  said: "Said",
  thought: "Thought",
  called: "Called",
  arguments: "Arguments",
  returned: "Returned",
  prompt: "Prompt",
};

let waiting = 0;
let typedFor;

export const isCounting = () => waiting > 0 && state.search !== "" && !state.against;

const openWith =
  (list) =>
  ({ name }) =>
    go({ ...NO_EPISODE, ...WHOLE_LIST, ...list, file: name });

function compare(first, second) {
  forgetComparison();
  go({ ...NO_EPISODE, ...WHOLE_LIST, against: first.name, file: second.name });
}

// `saved` are the run's files of episodes, in order. It returns what is wrong with the run, if anything is.
export async function drawTraining(get, saved) {
  const [{ latest, curves, steps, tasks, problem }, found] = await Promise.all([
    get("training"),
    state.search && get("training/search", { search: state.search, within: state.within }),
  ]);
  waiting = found?.waiting ?? 0;
  const lastOf = (some) =>
    Math.max(1, ...some.flatMap(({ series }) => Object.values(series).map((points) => points.at(-1)?.[0] ?? 0)));
  const [last, lastWarm] = [false, true].map((warm) => lastOf(curves.filter((curve) => curve.is_warm_start === warm)));
  const warming = latest?.phase === "warm_start";
  fill($("summary"), pairs([[warming ? "warm start, step" : "step", latest && count(latest.step)]]));
  if (!curves.length) return (fill($("overview"), h("p.empty", "Waiting for the first step.")), problem);
  // The frame stays, and with it what is typed and how far it is scrolled.
  if (!$("overview").querySelector(".charts")) {
    typedFor = undefined;
    $("overview").replaceChildren(
      h(".tools", searchForm(), compareForm()),
      h(".found"),
      h(".charts"),
      h("h3"),
      h(".tasks.scroll"),
    );
  }
  const [tools, finding, charts, title, table] = $("overview").children;
  drawTools(tools, saved);
  fill(finding, found && findingOf(found));
  const plain = { open: openWith({}), compare };
  const drawn = curves.map((curve) =>
    curve.is_warm_start ? chart(curve, lastWarm, [], {}) : chart(curve, last, saved, plain),
  );
  const listed = { search: state.search, within: state.within };
  fill(charts, found && chart(shareCurve(found), last, saved, { open: openWith(listed), compare }), drawn);
  const about = h("span.dim", "A validation saves only a few. A task opens its episodes across steps.");
  fill(title, tasks.length > 0 && h("span", "Reward of each saved validation task ", about));
  fill(table, tasks.length > 0 && taskTable(steps, tasks));
  return problem ?? found?.problem;
}

function searchForm() {
  const text = h("input", {
    type: "search",
    placeholder: "Search every step  ( / )",
    "aria-label": "Search every step",
  });
  const places = Object.entries(PLACES).map(([value, name]) => h("option", { value }, name));
  const within = h("select", { "aria-label": "Where to search" }, places);
  const form = h("form", { role: "search" }, text, within, h("button", "Search"));
  const search = () => go({ search: text.value, within: within.value });
  form.onsubmit = (event) => (event.preventDefault(), search());
  within.onchange = search;
  text.oninput = () => text.value || search();
  return form;
}

function compareForm() {
  const [first, second] = ["Earlier step", "Later step"].map((name) => h("select", { "aria-label": name }));
  const form = h("form", { title: "Or drag across a curve" }, first, "→", second, h("button", "Compare"));
  form.onsubmit = (event) => (event.preventDefault(), compare({ name: first.value }, { name: second.value }));
  return form;
}

function drawTools(tools, saved) {
  const [[text, within], [first, second]] = tools.children;
  if (typedFor !== (typedFor = JSON.stringify([state.search, state.within]))) {
    [text.value, within.value] = [state.search, state.within];
  }
  const trained = saved.filter(({ phase }) => phase === "train");
  for (const [select, index] of [
    [first, 0],
    [second, -1],
  ]) {
    const isNew = select.length < 2;
    fill(
      select,
      saved.map((each) => h("option", { value: each.name }, titleOf(each))),
    );
    if (isNew) select.value = (trained.length > 1 ? trained : saved).at(index)?.name;
  }
  tools.hidden = saved.length === 0;
  first.form.hidden = saved.length < 2;
}

function shareCurve({ steps }) {
  const points = (phase) =>
    steps
      .filter((each) => each.phase === phase && each.searched)
      .map(({ step, found, searched }) => [step, found / searched]);
  const series = { train: points("train"), validation: points("validation") };
  return { title: "Share of episodes that match", is_share: true, fits: true, series };
}

function findingOf({ steps, waiting, unsaved }) {
  if (waiting) return h("p", `Searching… ${several(waiting, "step")} to go.`);
  const first = steps.find(({ found }) => found > 0);
  if (!first) return h("p", `“${state.search}” is in no saved episode. ${unsaved}`);
  const href = link({ file: first.file, search: state.search, within: state.within });
  const share = `${count(first.found)} of ${several(first.searched, "episode")} (${percent(first.found / first.searched)})`;
  return h("p", `“${state.search}” is first found at `, h("a", { href }, titleOf(first)), `, in ${share}. ${unsaved}`);
}

function taskTable(steps, tasks) {
  const rewards = tasks
    .flatMap((task) => Object.values(task.steps).map(({ reward }) => reward))
    .filter((reward) => reward !== null);
  const [least, most] = [Math.min, Math.max].map((pick) => rewards.reduce((a, b) => pick(a, b), rewards[0]));
  const anchor = (settings, ...content) => h("a", { href: link(settings), "data-key": link(settings) }, ...content);
  const row = (task) => {
    const first = steps.find(({ step }) => task.steps[step]);
    const cells = steps.map(({ step, file }) => {
      if (!task.steps[step]) return h("td");
      const { address, reward, errors } = task.steps[step];
      const failed = errors ? ` (${count(errors)} not scored)` : "";
      const heat = Math.round((4 * ((reward ?? least) - least)) / (most - least)) || 0;
      const text = reward === null ? "error" : fixed(reward) + failed;
      return h(`td.number.heat${heat}`, anchor({ file, ...address }, text));
    });
    return h(
      "tr",
      h(
        "th",
        anchor({ file: first.file, ...task.steps[first.step].address, view: "steps" }, { title: task.task }, task.task),
      ),
      cells,
    );
  };
  const head = h(
    "tr",
    h("th", "Task"),
    steps.map(({ step, file }) => h("th.number", anchor({ file }, `Step ${step}`))),
  );
  return h("table", h("thead", head), h("tbody", tasks.map(row)));
}
