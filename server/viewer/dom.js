// The only way that the page makes elements. Strings become text nodes, so a model's text is never read as markup.

const DRAWN = new Set(["svg", "g", "path", "circle", "text"]);

export const $ = (id) => document.getElementById(id);

export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = DRAWN.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag || "div");
  element.classList.add(...classes);
  for (const child of children.flat()) {
    if (child instanceof Node) element.append(child);
    else if (typeof child === "string") element.append(spellControls(child));
    else if (child) for (const [name, value] of Object.entries(child)) element.setAttribute(name, value);
  }
  return element;
}

const markupOf = new WeakMap();

// Gives a parent these children, but keeps each that it already has, with its focus and any selected text.
export function fill(parent, ...children) {
  const had = new Map([...parent.children].map((child) => [markupOf.get(child), child]));
  const wanted = children
    .flat()
    .filter(Boolean)
    .map((child) => {
      const markup = markupOf.get(child) ?? child.outerHTML;
      const kept = had.get(markup) ?? child;
      had.delete(markup);
      markupOf.set(kept, markup);
      return kept;
    });
  const focused = parent.contains(document.activeElement) && document.activeElement.dataset.key;
  const stays = new Set(wanted);
  for (const child of [...parent.children]) if (!stays.has(child)) child.remove();
  let next = parent.firstChild;
  for (const child of wanted) {
    if (child === next) next = next.nextSibling;
    else parent.insertBefore(child, next);
  }
  if (focused) parent.querySelector(`[data-key="${CSS.escape(focused)}"]`)?.focus({ preventScroll: true });
}

export function firstInSight(scroller, elements) {
  const frame = scroller.getBoundingClientRect();
  const inSight = ({ top, bottom, left, right }) =>
    bottom > frame.top && top < frame.bottom && right > frame.left && left < frame.right;
  return elements.find((element) => element && inSight(element.getBoundingClientRect()));
}

// Opens whatever an element is folded in, and scrolls to it.
export function reveal(element, block) {
  for (let fold = element; (fold = fold.parentElement.closest("details"));) fold.open = true;
  element.scrollIntoView({ block, inline: "nearest" });
}

// Makes a change, and scrolls so that the first of these elements that was in sight stays where it was.
export function steadily(scroller, elements, change) {
  const anchor = firstInSight(scroller, elements);
  const before = anchor?.getBoundingClientRect();
  change();
  const after = anchor?.isConnected && anchor.getBoundingClientRect();
  if (after) scroller.scrollBy(after.left - before.left, after.top - before.top);
}

// Setting the same text again would have a screen reader say it again.
export function say(element, text) {
  const spelt = spellControls(text ?? "");
  if (element.textContent !== spelt) element.textContent = spelt;
}

// Control codes would be invisible, and direction marks would reorder the text around them.
function spellControls(text) {
  const spell = (code) => "\\u" + code.charCodeAt(0).toString(16).padStart(4, "0");
  return text.replace(/[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g, spell);
}

export const count = (value) => value.toLocaleString("en-US");
export const several = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;
// Rounded first, so that what rounds to zero has no sign.
export const decimals = (value, digits) => (+value.toFixed(digits)).toFixed(digits);

// Adds digits where a small value would lose its own, or a value would read as a whole number that it is not.
export function fixed(value, digits = 2) {
  if (value === null) return "–";
  const offWhole = Math.abs(value - Math.round(value));
  if (offWhole < 1e-9) return decimals(value, digits);
  if (Math.abs(value) < 1e-4) return value.toExponential(1).replace(".0", "");
  if (Math.abs(value) < 0.1) return String(+value.toPrecision(2)).padEnd(digits + 2 + (value < 0), "0");
  return decimals(value, offWhole > 1e-6 ? Math.max(digits, Math.ceil(-Math.log10(2 * offWhole))) : digits);
}

export const signed = (value) => (+fixed(value) > 0 ? "+" : "") + fixed(value);
export const percent = (value) => (value > 0 && value < 0.0005 ? "<0.1" : decimals(100 * value, 1)) + "%";
export const titleOf = ({ name, step, phase }) =>
  phase ? `step ${step}${phase === "validation" ? " validation" : ""}` : name === "./" ? "training run" : name;
export const plain = (value) => (typeof value === "string" ? value : JSON.stringify(value));

// Terms and their values, without those whose value is missing.
export function pairs(entries) {
  return entries.filter(([, value]) => value).map(([name, value]) => h("", h("dt", name), h("dd", value)));
}

export function outcome({ won, stop_reason }) {
  if (stop_reason === "error") return h("span.outcome.bad", "⚠ error");
  if (won) return h("span.outcome.good", "✓ won");
  if (stop_reason !== "done") return h("span.outcome.cut", "… " + stop_reason);
  return h("span.outcome", won === false ? "✗ lost" : "done");
}
