// The reader's place in a long episode: an outline of its turns, and jumps to a turn, a fault or a match.

import { go, settle } from "./address.js";
import { $, fill, h, reveal } from "./dom.js";

const SHORT = 6;

let episode;
let jump = {}; // The last turns cannot be scrolled to the top, so the latest jump counts until the reader scrolls.
let markAt = -1;

const seams = () => [...$("view").querySelectorAll("[data-turn]")];

// Turns are numbered from 1 here, as on the page. With no episode, the outline is hidden.
export function drawOutline(shown) {
  [episode, jump, markAt] = [shown, {}, -1];
  const faulty = [...(episode?.turns.keys() ?? [])].filter((turn) => episode.turns[turn].faults.length);
  $("outline").hidden = !episode || (episode.line.length <= SHORT && !(faulty.length && episode.turns.length > 1));
  if ($("outline").hidden) return;
  const button = (selector, turn, text) => {
    const { excerpt, faults } = episode.turns[turn];
    const title = [`Turn ${turn + 1}`, ...faults, excerpt].join("\n");
    const element = h(selector, { title, tabindex: -1, "data-to": turn + 1 }, text);
    element.onclick = () => goToTurn(turn + 1);
    return element;
  };
  const chips = episode.line.map((turn) => {
    const { faults, matches } = episode.turns[turn];
    const classes = (faults.length ? ".faulty" : "") + (matches ? ".matching" : "");
    return button(`button${classes}`, turn, `${turn + 1}${faults.length ? "!" : ""}`);
  });
  fill(
    $("outline"),
    episode.line.length > SHORT && h(".chips", h("span.dim", "Turns ", h("kbd", "n"), " ", h("kbd", "p")), chips),
    faulty.length > 0 &&
      h(
        ".faults",
        h("span.dim", "Faults ", h("kbd", "f")),
        faulty.map((turn) => button("button.bad", turn, `⚠ ${turn + 1} ${episode.turns[turn].faults.join(", ")}`)),
      ),
  );
}

// Returns the turn at the top of the view, or 0 in the opening. Episodes side by side have none.
export function currentTurn() {
  if (!episode) return undefined;
  if (jump.scrollTop === $("view").scrollTop) return jump.turn;
  const top = $("view").getBoundingClientRect().top;
  const isPassed = (seam) =>
    seam.getBoundingClientRect().top <= top + parseFloat(getComputedStyle(seam).scrollMarginTop) + 8;
  return $("view").scrollTop ? +(seams().findLast(isPassed)?.dataset.turn ?? 0) : 0;
}

export function scrollToTurn(turn) {
  // A turn that trains nothing has no place among the tokens, so the nearest before it stands in.
  const seam =
    seams().find((each) => +each.dataset.turn === turn) ?? seams().findLast((each) => each.dataset.turn < turn);
  if (seam) seam.scrollIntoView({ block: "start" });
  else $("view").scrollTop = 0;
  jump = { turn, scrollTop: $("view").scrollTop };
  markCurrent();
}

function goToTurn(turn) {
  if (turn && !episode.line.includes(turn - 1)) return go({ turn, at: "" });
  scrollToTurn(turn);
  settle({ at: turn || "" });
}

export function stepTurn(direction) {
  const [turns, now] = [[0, ...(episode?.line ?? []).map((turn) => turn + 1)], currentTurn()];
  const turn = direction > 0 ? turns.find((each) => each > now) : turns.findLast((each) => each < now);
  if (turn !== undefined) goToTurn(turn);
}

// It goes through the faults of all branches, and starts again after the last.
export function stepFault(direction) {
  const turns = (episode?.turns ?? []).flatMap(({ faults }, turn) => (faults.length ? [turn + 1] : []));
  if (direction < 0) turns.reverse();
  const now = currentTurn();
  if (turns.length) goToTurn(turns.find((turn) => direction * (turn - now) > 0) ?? turns[0]);
}

// The first step passes over the opening, if the text is anywhere else.
export function stepMatch(direction, block = "center") {
  const marks = [...$("view").querySelectorAll("mark")];
  if (!marks.length) return;
  marks[markAt]?.classList.remove("current");
  const first = marks.findIndex((mark) => !mark.closest(".opening"));
  markAt = markAt < 0 ? Math.max(first, 0) : (markAt + direction + marks.length) % marks.length;
  marks[markAt].classList.add("current");
  reveal(marks[markAt], block);
}

function markCurrent() {
  if ($("outline").hidden) return;
  const turn = currentTurn();
  for (const chip of $("outline").querySelectorAll(".chips button")) {
    const isCurrent = +chip.dataset.to === turn;
    if (isCurrent && chip.ariaCurrent !== "true") chip.scrollIntoView({ block: "nearest" });
    chip.ariaCurrent = String(isCurrent);
  }
}

$("view").addEventListener("scroll", markCurrent);
