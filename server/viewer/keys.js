// The keyboard, and the two buttons that stand for keys.

import { $ } from "./dom.js";
import { focusList, move, turnPage } from "./list.js";
import { stepFault, stepMatch, stepTurn } from "./outline.js";

function switchTheme() {
  const dark = (localStorage.theme ?? (matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "")) === "dark";
  document.documentElement.style.colorScheme = localStorage.theme = dark ? "light" : "dark";
}

// Wherever the focus is, since the list has keys of its own. In a narrow window the whole page scrolls.
function scrollPage(direction) {
  const pane = [$("view"), $("overview")].find((each) => each.scrollHeight > each.clientHeight);
  const barHeight = pane?.querySelector(".bar")?.offsetHeight ?? 0;
  (pane ?? window).scrollBy(0, direction * 0.9 * ((pane?.clientHeight ?? innerHeight) - barHeight));
}

function actionFor({ key, target, shiftKey }) {
  const scrolling = { PageDown: () => scrollPage(1), PageUp: () => scrollPage(-1) };
  const isOverview = document.body.matches(".overview");
  const leave = isOverview ? () => target.blur() : focusList;
  if (target.matches("select")) return key === "Escape" && leave;
  if (target.matches("input")) {
    return { ...scrolling, Escape: leave, Enter: !isOverview && (() => (focusList(), move(0))) }[key];
  }
  const always = { ...scrolling, "?": () => $("help").showModal(), t: switchTheme };
  if (isOverview) return { ...always, "/": () => $("overview").querySelector("input")?.select() }[key];
  const arrows = !target.closest("main");
  const step = $("view").firstChild?.step;
  const tabs = [...$("tabs").children].map((tab) => [
    tab.querySelector("kbd").textContent,
    !tab.hidden && (() => tab.click()),
  ]);
  return {
    ...always,
    ...Object.fromEntries(tabs),
    j: () => move(1),
    k: () => move(-1),
    n: () => stepTurn(1),
    p: () => stepTurn(-1),
    f: () => stepFault(1),
    F: () => stepFault(-1),
    m: () => stepMatch(1),
    M: () => stepMatch(-1),
    ArrowDown: arrows && (() => move(1)),
    ArrowUp: arrows && (() => move(-1)),
    ArrowRight: step && (() => step(1, shiftKey)),
    ArrowLeft: step && (() => step(-1, shiftKey)),
    Enter: target.matches("tr") && (() => (target.click(), $("view").focus())),
    Escape: focusList,
    "]": () => turnPage(1),
    "[": () => turnPage(-1),
    "/": () => $("search").select(),
  }[key];
}

addEventListener("keydown", (event) => {
  const action = !(event.ctrlKey || event.metaKey || event.altKey || $("help").open) && actionFor(event);
  if (!action) return;
  event.preventDefault();
  action();
});
$("theme").onclick = switchTheme;
$("show-help").onclick = () => $("help").showModal();
document.documentElement.style.colorScheme = localStorage.theme ?? "";
