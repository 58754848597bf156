// A training run as a whole: curves by step, and each task across the steps whose episodes were saved.

import { NO_EPISODE, WHOLE_LIST, go, link } from "./address.js";
import { $, count, fill, fixed, h, pairs, percent } from "./dom.js";

const [WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM] = [440, 170, 48, 426, 10, 148];

export function drawTraining({ latest, curves, steps, tasks }) {
  const last = Math.max(
    1,
    ...curves.flatMap(({ series }) => Object.values(series).map((points) => points.at(-1)?.[0] ?? 0)),
  );
  const warming = latest?.phase === "warm_start";
  fill($("summary"), pairs([[warming ? "warm start, step" : "step", latest && count(latest.step)]]));
  if (!curves.length) return fill($("overview"), h("p.empty", "Waiting for the first step."));
  // The frame stays, and with it how far it is scrolled.
  if (!$("overview").querySelector(".charts")) fill($("overview"), h(".charts"), h("h3"), h(".tasks.scroll"));
  const [charts, title, table] = $("overview").children;
  fill(
    charts,
    curves.map((curve) => chart(curve, last, steps)),
  );
  fill(
    title,
    tasks.length > 0 &&
      h("span", "Reward of each saved task ", h("span.dim", "A task opens its episodes across steps.")),
  );
  fill(table, tasks.length > 0 && taskTable(steps, tasks));
}

function chart({ title, is_share, series }, last, steps) {
  // A value that was not finite comes as null.
  const lines = Object.entries(series)
    .map(([name, all]) => [name, all.filter(([, value]) => value !== null)])
    .filter(([, points]) => points.length);
  const values = lines.flatMap(([, points]) => points.map(([, value]) => value));
  const marks = is_share
    ? [0, 0.5, 1]
    : ticks(
        values.reduce((a, b) => Math.min(a, b), values[0] ?? 0),
        values.reduce((a, b) => Math.max(a, b), values[0] ?? 0),
      );
  const x = (step) => LEFT + (step / last) * (RIGHT - LEFT);
  const y = (value) => BOTTOM - ((value - marks[0]) / (marks.at(-1) - marks[0])) * (BOTTOM - TOP);
  const format = is_share ? percent : fixed;

  const [cursor, readout] = [h("path.cursor"), h("output.dim")];
  const plot = h(
    "svg",
    { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": `${title}, by step` },
    marks.flatMap((mark) => [
      h("path.rule", { d: `M${LEFT} ${y(mark)}H${RIGHT}` }),
      h("text", { x: LEFT - 8, y: y(mark) + 4, "text-anchor": "end" }, is_share ? `${100 * mark}%` : String(mark)),
    ]),
    ticks(0, last)
      .filter((step) => Number.isInteger(step) && step <= last)
      .map((step) => h("text", { x: x(step), y: HEIGHT - 4, "text-anchor": "middle" }, count(step))),
    lines.map(([name, points]) =>
      h(
        `g.series.${name}`,
        h("path", { d: "M" + points.map(([step, value]) => `${x(step)} ${y(value)}`).join("L") }),
        (name === "train" && points.length > 1 ? [] : points).map(([step, value]) =>
          h("circle", { cx: x(step), cy: y(value), r: 3, "data-step": step }),
        ),
      ),
    ),
    cursor,
  );

  const nearest = (items, stepOf, step) =>
    items.reduce((a, b) => (Math.abs(stepOf(b) - step) < Math.abs(stepOf(a) - step) ? b : a), items[0]);
  const stepAt = ({ clientX }) => {
    const box = plot.getBoundingClientRect();
    return ((((clientX - box.left) / box.width) * WIDTH - LEFT) / (RIGHT - LEFT)) * last;
  };
  const savedAt = (event) => nearest(steps, ({ step }) => step, stepAt(event));
  plot.onpointermove = (event) => {
    const closest = lines.map(([name, points]) => [name, ...nearest(points, ([step]) => step, stepAt(event))]);
    const at = nearest(closest, ([, step]) => step, stepAt(event))?.[1];
    if (at === undefined) return;
    const facts = closest.filter(([, step]) => step === at).map(([name, , value]) => `${name} ${format(value)}`);
    const saved = savedAt(event);
    cursor.setAttribute("d", `M${x(at)} ${TOP}V${BOTTOM}`);
    readout.textContent =
      `Step ${at}: ${facts.join(", ")}.` +
      (saved ? ` A click opens step ${saved.step}${saved.step === at ? "" : ", the nearest saved"}.` : "");
  };
  plot.onpointerleave = () => (cursor.removeAttribute("d"), readout.replaceChildren());
  plot.onclick = (event) => steps.length && go({ ...NO_EPISODE, ...WHOLE_LIST, file: savedAt(event).file });
  const legend = lines.map(([name]) => h(`span.key.series.${name}`, name));
  return h(
    "figure",
    { "data-saved": steps.map(({ step }) => step) },
    h("figcaption", h("h3", title), legend),
    plot,
    readout,
  );
}

// Round numbers that take in the range.
function ticks(least, most) {
  const rough = (most - least || Math.abs(most) || 1) / 5;
  const unit = [1, 2, 5, 10]
    .map((factor) => factor * 10 ** Math.floor(Math.log10(rough)))
    .find((each) => each >= rough);
  const first = Math.floor(least / unit);
  return Array.from(
    { length: Math.max(Math.ceil(most / unit) - first, 1) + 1 },
    (_, index) => +((first + index) * unit).toPrecision(12),
  );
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
