// The page's state, which lives in the address, so that every view has a link and Back and Forward move between them.

// `turn` chooses a branch, `at` is the turn that is being read, and `part` is a page of episodes side by side.
export const NO_EPISODE = {
  run: "",
  group: "",
  sample: "",
  seat: "",
  copy: "",
  turn: "",
  at: "",
  part: "",
  episode: "",
};
export const WHOLE_LIST = {
  search: "",
  within: "all",
  only: "",
  stop_reason: "",
  order: "episode",
  descending: "false",
  start: "0",
};
// `against` is the run that `file` is compared with, and `task` one task of that comparison.
const DEFAULTS = { file: "", against: "", task: "", ...NO_EPISODE, view: "conversation", ...WHOLE_LIST };

export const state = {};
let changed;
let keyIsHeld = false;

export function link(settings) {
  const all = Object.entries({ ...DEFAULTS, ...settings });
  return "#" + new URLSearchParams(all.filter(([name, value]) => String(value) !== DEFAULTS[name]));
}

export const addressOf = ({ run, group, sample, seat, copy }) => ({ run, group, sample, seat, copy });
export const keyOf = (address) => JSON.stringify(addressOf(address));

// Fills in what the address left open, which is no step to go back to.
export function settle(changes) {
  history.replaceState(null, "", link({ ...state, ...changes }));
  read();
}

export function go(changes, { replace = keyIsHeld } = {}) {
  const next = link({ ...state, ...changes });
  history[replace || next === link(state) ? "replaceState" : "pushState"](null, "", next);
  read();
  changed();
}

export function watchAddress(onChange) {
  changed = onChange;
  addEventListener("hashchange", () => (read(), changed()));
  for (const type of ["keydown", "keyup"]) addEventListener(type, (event) => (keyIsHeld = event.repeat), true);
  read();
}

function read() {
  const given = new URLSearchParams(location.hash.slice(1));
  for (const name in DEFAULTS) state[name] = given.get(name) ?? DEFAULTS[name];
}
