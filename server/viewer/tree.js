// An episode's turns as a tree that grows to the right. One that is a single line has none.

import { go, state } from "./address.js";
import { $, count, fill, h, several } from "./dom.js";

const [COLUMN, ROW, WIDTH, HEIGHT] = [78, 25, 62, 20];

let drawnFor;

export const isLinear = (turns) => turns.every(({ parent }, number) => parent === (number ? number - 1 : null));
const sampledBy = (turns, line) => line.reduce((sum, number) => sum + turns[number].sampled, 0);

export function drawTree(episode, name) {
  $("tree").hidden = !episode || isLinear(episode.turns);
  if ($("tree").hidden) return;
  const { turns, line, final_line, untrained } = episode;
  const places = layOut(turns, final_line);
  const [onBranch, total] = [new Set(line), sampledBy(turns, [...turns.keys()])];
  const [width, height] = [0, 1].map((axis) => places.reduce((most, place) => Math.max(most, place[axis]), 0));

  const edges = (numbers) =>
    numbers
      .filter((number) => turns[number].parent !== null)
      .map((number) => {
        const [[, from], [x, y]] = [places[turns[number].parent], places[number]];
        return `M${x - COLUMN + WIDTH} ${from + HEIGHT / 2}h${(COLUMN - WIDTH) / 2}V${y + HEIGHT / 2}H${x}`;
      });
  const lines = h(
    "svg",
    { width: width + WIDTH + 48, height: height + HEIGHT, "aria-hidden": true },
    h("path", { d: edges([...turns.keys()]).join("") }),
    h("path.branch", { d: edges(line).join("") }),
    final_line.slice(-1).map((last) => h("text", { x: places[last][0] + WIDTH + 6, y: places[last][1] + 14 }, "final")),
  );
  const chosen = state.turn ? state.turn - 1 : line[0];
  const nodes = turns.map(({ sampled, train, excerpt, faults, matches }, number) => {
    const trains = train && !untrained;
    const about = [`Turn ${number + 1}`, trains ? several(sampled, "trained token") : "not trained", ...faults].join(
      ", ",
    );
    const attributes = {
      "data-key": number,
      "aria-label": about,
      title: `${about}\n${excerpt}`,
      "aria-pressed": onBranch.has(number),
      tabindex: number === (chosen ?? 0) ? 0 : -1,
    };
    const node = h(
      "button" + (trains ? "" : ".untrained") + (faults.length ? ".faulty" : "") + (matches ? ".matching" : ""),
      attributes,
      h("b", `${number + 1}${faults.length ? "!" : ""}`),
      total > 0 && h("span", train ? count(sampled) : "–"),
    );
    [node.style.left, node.style.top] = places[number].map((pixels) => `${pixels}px`);
    node.onclick = () => go({ turn: number + 1, at: "" });
    node.onkeydown = (event) => {
      if (!event.key.startsWith("Arrow") || event.altKey || event.ctrlKey || event.metaKey) return;
      event.preventDefault();
      event.stopPropagation();
      const next = $("turns").querySelector(`[data-key="${neighbour(event.key, number, turns, places)}"]`);
      next?.focus();
      next?.click();
    };
    return node;
  });

  const leaves = turns.length - new Set(turns.map(({ parent }) => parent).filter((parent) => parent !== null)).size;
  const trains =
    total > 0 &&
    ` This one ${untrained ? "sampled" : "trains"} ${count(sampledBy(turns, line))} of ${several(total, "token")}; each turn shows its share.`;
  fill(
    $("tree").firstElementChild,
    h("span", `${several(turns.length, "turn")} in ${count(leaves)} branches.`, trains),
  );
  fill($("turns"), lines, nodes);
  if (drawnFor !== name) $("turns").scrollTo(0, 0);
  $("turns").querySelector(`[data-key="${+chosen}"]`)?.scrollIntoView({ block: "nearest", inline: "nearest" });
  drawnFor = name;
}

// Left is the parent and right the nearest child. Up and down stay in the column.
function neighbour(key, number, turns, places) {
  if (key === "ArrowLeft") return turns[number].parent;
  const [x, y] = places[number];
  const fits = {
    ArrowRight: (other) => turns[other].parent === number,
    ArrowUp: (other) => places[other][0] === x && places[other][1] < y,
    ArrowDown: (other) => places[other][0] === x && places[other][1] > y,
  }[key];
  const distance = (other) => Math.abs(places[other][1] - y);
  return [...turns.keys()].filter(fits).sort((a, b) => distance(a) - distance(b))[0];
}

// A branch keeps to one row, by the final line or else by first children. Later forks are placed first, and each branch
// below all that its columns hold, so no two edges cross.
function layOut(turns, finalLine) {
  const isFinal = new Set(finalLine);
  const children = turns.map(() => []);
  const roots = [];
  turns.forEach(({ parent }, number) => {
    if (parent === null) roots.push(number);
    else if (isFinal.has(number)) children[parent].unshift(number);
    else children[parent].push(number);
  });
  const [places, lowest] = [[], []];
  roots.sort((a, b) => !children[a].length - !children[b].length); // Lone turns fit in below the others.
  const waiting = roots.reverse().map((root) => [root, 0, -1]);
  while (waiting.length) {
    const [first, column, parentRow] = waiting.pop();
    const branch = [first];
    while (children[branch.at(-1)].length) branch.push(children[branch.at(-1)][0]);
    const row = 1 + Math.max(parentRow, ...lowest.slice(column, column + branch.length));
    branch.forEach((number, offset) => {
      places[number] = [(column + offset) * COLUMN, row * ROW];
      lowest[column + offset] = row;
      for (const fork of children[number].slice(1).reverse()) waiting.push([fork, column + offset + 1, row]);
    });
  }
  return places;
}
