// The only way that the page makes elements. Strings become text nodes, so a model's text is never read as markup.

export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag || "div");
  element.classList.add(...classes);
  for (const child of children.flat()) {
    if (child instanceof Node) element.append(child);
    else if (typeof child === "string") element.append(spellControls(child));
    else if (child) for (const [name, value] of Object.entries(child)) element.setAttribute(name, value);
  }
  return element;
}

// Control codes would be invisible, and direction marks would reorder the text around them.
function spellControls(text) {
  const spell = (code) => "\\u" + code.charCodeAt(0).toString(16).padStart(4, "0");
  return text.replace(/[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g, spell);
}

export const count = (value) => value.toLocaleString("en-US");
export const several = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;
export const fixed = (value, digits = 2) => (value === null ? "–" : value.toFixed(digits));
export const signed = (value) => (value > 0 ? "+" : "") + fixed(value);
export const percent = (value) => (100 * value).toFixed(1) + "%";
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
