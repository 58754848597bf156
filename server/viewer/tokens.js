// The token view. Each stretch between two seams is a block; a sampled token has a colour and a bar for its logprob.
// Of a tree it shows the tokens of the chosen branch, and names the other branches.

import { go } from "./address.js";
import { count, decimals, h, percent, reveal, several } from "./dom.js";
import { picture } from "./episode.js";
import { isLinear } from "./tree.js";

const NO_WIDTH = /^[\p{Cf}\p{M}\p{Default_Ignorable_Code_Point}\r\u2028\u2029]+$/u;
const UNFOLDED = 48;
const LEVELS = [
  [Math.log(0.9), "≥ 90%"],
  [Math.log(0.5), "≥ 50%"],
  [Math.log(0.1), "≥ 10%"],
  [-Infinity, "< 10%"],
];

let pointerAt;
addEventListener("pointermove", ({ screenX, screenY }) => (pointerAt = `${screenX} ${screenY}`));

const codePoint = (character) => "U+" + character.codePointAt(0).toString(16).toUpperCase().padStart(4, "0");
const spansOf = ({ spans, untrained_spans }, number) =>
  [...spans, ...untrained_spans].filter(({ segment }) => segment === number);

export function tokensView({ segments, texts, pieces, images, controls, problem }, episode) {
  if (segments.length === 0) return h("p.empty", "This episode holds no tokens.");
  const { turns, line, on_policy, untrained } = episode;
  const isControl = new Set(controls);
  const [isTree, onBranch] = [!isLinear(turns), new Set(line)];
  const tokens = [];
  const seams = [];

  function token(number, position, turn) {
    const { token_ids, loss_mask, logprobs } = segments[number];
    const [id, mask, text] = [token_ids[position], loss_mask[position], texts?.[number][position]];
    const logprob = mask && on_policy ? (logprobs[position] ?? null) : null;
    const colour = logprob === null ? ".unknown" : `.level${LEVELS.findIndex(([least]) => logprob >= least)}`;
    const classes = (mask ? colour : turn ? ".schema" : "") + (mask && !untrained ? ".trained" : "");
    const element = h(
      `span.token${classes}${isControl.has(id) ? ".control" : ""}`,
      { "data-index": tokens.length },
      NO_WIDTH.test(text) && { "data-code": [...text].map(codePoint).join(" ") },
      text === undefined ? String(id) : text.replaceAll("\n", "↵\n"),
    );
    tokens.push({ element, position, turn, id, mask, text, logprob, piece: pieces?.[id] });
    return element;
  }

  // The tokens that stand for an image are one fold.
  function elementsOf(number, { start, end, turn }) {
    const elements = [];
    const imageAt = new Map(images[number]?.map((image) => [image.start, image]));
    for (let at = start; at < end;) {
      const image = imageAt.get(at);
      const length = image ? Math.max(Math.min(image.end, end) - at, 1) : 1;
      const own = Array.from({ length }, () => token(number, at++, turn));
      const summary = image && h("summary", picture(episode, image.image), ` image, ${several(length, "token")}`);
      elements.push(image ? h("details.image", summary, own) : own[0]);
    }
    return elements;
  }

  const blocks = segments.map((segment, number) => {
    const sampled = count(segment.loss_mask.filter(Boolean).length);
    const sizes = `${count(segment.token_ids.length)} tokens · ${sampled} ${untrained ? "sampled" : "trained"}`;
    const title = h("h3.seam", `Segment ${number + 1} of ${segments.length}`, h("span.dim", sizes));
    const owners = [...turns.keys()].filter((turn) => spansOf(turns[turn], number).length);
    const others = isTree ? owners.filter((turn) => !onBranch.has(turn)) : [];
    const elsewhere = others.length > 0 && otherBranch(others);
    if (elsewhere && others.length === owners.length) return (title.append(elsewhere), h("section.closed", title));
    // Where the segment goes on into another branch, the messages that lead there are that branch's too.
    const own = stretches(segment, number, turns);
    if (elsewhere) own.length = own.findLastIndex(({ turn }) => turn && onBranch.has(turn.turn - 1)) + 1;
    const trunkEnd = isTree ? (turns[owners[0]]?.parent ?? null) : null;
    const parts = own.map((stretch) => {
      const { start, end, turn } = stretch;
      seams.push(tokens.length);
      const elements = elementsOf(number, stretch);
      const mask = segment.loss_mask[start];
      const label = turn ? `Turn ${turn.turn}` : mask ? "Reply" : start === 0 ? "Prompt" : "Added";
      const remark =
        turn && !mask ? "schema, not trained" : start === 0 && trunkEnd !== null && `masked, with turn ${trunkEnd + 1}`;
      const gutter = h(".gutter", h("b", label), h("span.dim", `${start}–${end - 1}`), remark && h("i", remark));
      const body = !mask && !turn && elements.length > 3 * UNFOLDED ? folded(elements) : elements;
      return h(
        `.stretch${mask || turn ? ".sampled" : ""}`,
        turn && { "data-turn": turn.turn },
        gutter,
        h(texts ? "pre" : "pre.ids", body),
      );
    });
    return h("section", title, parts, elsewhere && h("p.seam", elsewhere));
  });

  const readout = h("output.readout", "Point at a token, or step with ← and →.");
  const legend = h(
    ".legend",
    h("span.token", untrained ? "context" : "not trained"),
    h("span.dim", (untrained ? "sampled" : "trained") + (on_policy ? ", by probability:" : ":")),
    on_policy
      ? LEVELS.map(([, label], level) => h(`span.token.level${level}`, label))
      : h("span.token.unknown", "no logprob"),
  );
  const underSchema = line.reduce((sum, turn) => sum + turns[turn].untrained_tokens, 0);
  const notices = [
    problem,
    untrained && `None of these tokens is trained: ${untrained}.`,
    underSchema > 0 &&
      `A schema left ${several(underSchema, "sampled token")} untrained, since the engine gave no kept sets.`,
  ];
  const isOpen = (block) => !block.matches(".closed");
  const view = h(
    ".tokens",
    h(".bar", legend, readout),
    notices.filter(Boolean).map((notice) => h("p.notice", notice)),
    blocks.filter(isOpen),
    blocks.filter((block) => !isOpen(block)),
  );
  let current = -1;

  function point(index) {
    tokens[current]?.element.classList.remove("current");
    current = index;
    tokens[current].element.classList.add("current");
    readout.textContent = describe(tokens[current]);
  }

  // A pointer that rests has no say, though scrolling brings other tokens under it.
  view.onpointermove = ({ target, screenX, screenY }) => {
    if (pointerAt !== `${screenX} ${screenY}` && target.dataset.index) point(+target.dataset.index);
  };
  view.step = (direction, toSeam) => {
    const seam = direction > 0 ? seams.find((at) => at > current) : seams.findLast((at) => at < current);
    const start = Math.max(
      tokens.findIndex(
        (each) =>
          each.mask && each.element.getBoundingClientRect().top > view.firstChild.getBoundingClientRect().bottom,
      ),
      0,
    );
    const index = current < 0 ? start : toSeam ? seam : current + direction;
    if (!tokens[index]) return;
    point(index);
    reveal(tokens[index].element, "nearest");
  };
  return view;
}

function otherBranch(turns) {
  const open = h(
    "button",
    `Another branch: turn${turns.length > 1 ? "s" : ""} ${turns.map((turn) => turn + 1).join(", ")}`,
  );
  open.onclick = () => go({ turn: turns[0] + 1, at: "" });
  return open;
}

// A long untrained stretch shows its end, where the seam is, and the rest on request.
function folded(elements) {
  const earlier = h("summary", `${count(elements.length - UNFOLDED)} earlier tokens`);
  return [h("details", earlier, elements.slice(0, -UNFOLDED)), ...elements.slice(-UNFOLDED)];
}

// Cuts a segment wherever the mask, the turn or the weights change.
function stretches({ token_ids, loss_mask }, number, turns) {
  const owners = new Array(token_ids.length);
  turns.forEach((own, turn) => {
    for (const span of spansOf(own, number)) {
      owners.fill({ turn: turn + 1, version: span.weight_version }, span.start, span.end);
    }
  });
  const found = [];
  for (let at = 0; at < token_ids.length; at++) {
    const owner = owners[at];
    if (at === 0 || loss_mask[at] !== loss_mask[at - 1] || owner !== owners[at - 1]) {
      found.push({ start: at, turn: owner });
    }
    found.at(-1).end = at + 1;
  }
  return found;
}

function describe({ position, turn, id, mask, text, logprob, piece }) {
  const facts = [
    text !== undefined && JSON.stringify(text),
    piece && piece !== text && `piece ${piece}`,
    `ID ${id}`,
    `position ${position}`,
    `mask ${mask}`,
    logprob !== null && `logprob ${decimals(logprob, 4)} (${percent(Math.exp(logprob))})`,
    turn?.version && `weights ${turn.version}`,
  ];
  return facts.filter(Boolean).join("  ·  ");
}
