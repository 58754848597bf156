// One chart of values by step. A click opens a step's episodes, and a drag compares two steps.

import { count, fixed, h, percent } from "./dom.js";

const [WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM] = [440, 170, 56, 426, 10, 148];
const LEAST_DRAG = 6;

let pressed; // It is kept here, since a live run may replace the chart during a drag.

const nearest = (items, stepOf, step) =>
  items.reduce((a, b) => (Math.abs(stepOf(b) - step) < Math.abs(stepOf(a) - step) ? b : a), items[0]);

// `saved` are the run's files of episodes. `open` is called with one of them, and `compare` with two.
export function chart({ title, is_share, series, fits }, last, saved, { open, compare }) {
  // A value that was not finite comes as null.
  const lines = Object.entries(series)
    .map(([name, all]) => [name, all.filter(([, value]) => value !== null)])
    .filter(([, points]) => points.length);
  const values = lines.flatMap(([, points]) => points.map(([, value]) => value));
  const [least, most] = [Math.min, Math.max].map((pick) => values.reduce((a, b) => pick(a, b), values[0] ?? 0));
  const marks = !is_share ? ticks(least, most) : fits && most > 0 ? ticks(0, most) : [0, 0.5, 1];
  const x = (step) => LEFT + (step / last) * (RIGHT - LEFT);
  const y = (value) => BOTTOM - ((value - marks[0]) / (marks.at(-1) - marks[0])) * (BOTTOM - TOP);
  const format = is_share ? percent : fixed;
  const markText = (mark) =>
    is_share ? `${+(100 * mark).toPrecision(12)}%` : String(mark).length > 6 ? mark.toExponential() : String(mark);

  const [cursor, range, readout] = [h("path.cursor"), h("path.range"), h("output.dim")];
  const plot = h(
    "svg",
    { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": `${title}, by step` },
    range,
    marks.flatMap((mark) => [
      h("path.rule", { d: `M${LEFT} ${y(mark)}H${RIGHT}` }),
      h("text", { x: LEFT - 8, y: y(mark) + 4, "text-anchor": "end" }, markText(mark)),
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

  const stepAt = (clientX) => {
    const box = plot.getBoundingClientRect();
    return ((((clientX - box.left) / box.width) * WIDTH - LEFT) / (RIGHT - LEFT)) * last;
  };
  // A point of the validation stands for its own episodes, and any other place for the training's.
  const savedAt = (clientX, phase) => {
    const own = saved.filter((each) => each.phase === phase);
    return nearest(own.length ? own : saved, ({ step }) => step, stepAt(clientX));
  };
  const clicked = ({ clientX, target }) =>
    savedAt(clientX, target.matches(".validation circle") || !series.train ? "validation" : "train");
  const dragged = ({ clientX }) => {
    if (pressed === undefined || Math.abs(clientX - pressed) < LEAST_DRAG) return;
    const [first, second] = [Math.min, Math.max].map((pick) => savedAt(pick(pressed, clientX), "train"));
    return first !== second && [first, second];
  };
  plot.onpointerdown = ({ clientX, button }) => void (pressed = button === 0 ? clientX : undefined);
  plot.onpointermove = (event) => {
    const steps = dragged(event)?.map?.(({ step }) => step);
    range.setAttribute("d", steps ? `M${x(steps[0])} ${TOP}H${x(steps[1])}V${BOTTOM}H${x(steps[0])}Z` : "");
    if (steps) return void (readout.textContent = `Let go to compare step ${steps[0]} with step ${steps[1]}.`);
    const closest = lines.map(([name, points]) => [name, ...nearest(points, ([step]) => step, stepAt(event.clientX))]);
    const at = nearest(closest, ([, step]) => step, stepAt(event.clientX))?.[1];
    if (at === undefined) return;
    const facts = closest.filter(([, step]) => step === at).map(([name, , value]) => `${name} ${format(value)}`);
    const file = clicked(event);
    cursor.setAttribute("d", `M${x(at)} ${TOP}V${BOTTOM}`);
    readout.textContent =
      `Step ${at}: ${facts.join(", ")}.` +
      (file ? ` A click opens step ${file.step}${file.step === at ? "" : ", the nearest saved"}.` : "");
  };
  plot.onpointerup = (event) => {
    const [both, wasPressed] = [dragged(event), pressed !== undefined];
    pressed = undefined;
    if (both) compare(...both);
    else if (wasPressed && saved.length) open(clicked(event));
  };
  plot.onpointerleave = () => {
    for (const path of [cursor, range]) path.removeAttribute("d");
    readout.replaceChildren();
  };
  const legend = lines.map(([name]) => h(`span.key.series.${name}`, name));
  const savedKey = saved.length ? `${saved.length} to ${saved.at(-1).name}` : "";
  return h("figure", { "data-saved": savedKey }, h("figcaption", h("h3", title), legend), plot, readout);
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

addEventListener("pointerup", () => (pressed = undefined));
