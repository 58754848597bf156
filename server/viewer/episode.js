// An episode's heading, conversation and board, and several episodes side by side.

import { go, keyOf, state } from "./address.js";
import { count, decimals, fill, fixed, h, outcome, pairs, plain, several, signed, steadily } from "./dom.js";

const [FOLDED_LINES, FOLDED_CHARACTERS] = [8, 600];
const MARKS = { G: ["green", "●", "in place"], Y: ["yellow", "○", "elsewhere"], _: ["grey", "", "absent"] };

export function heading({ row, advantage, seats }, step) {
  return [
    h("h2", { title: row.task }, row.task),
    outcome(row),
    h(
      "dl.facts",
      pairs([
        ["reward", fixed(row.reward, 3)],
        ["advantage", signed(advantage)],
        ["step", step?.toString()],
        ["group", row.group_label ?? row.address.group],
        ["sample", row.address.sample],
        ["seat", seats > 0 && (row.seat ?? "main")],
        ["tokens", !row.tokens ? "none" : row.on_policy ? "exact" : "not exact"],
      ]),
    ),
  ];
}

export function conversationView(episode) {
  const section = (title, entries) =>
    entries.length > 0 && h("section", h("h3", title), h("dl.pairs", pairs(entries.map(([k, v]) => [k, plain(v)]))));
  const metrics = Object.entries(episode.metrics).map(([name, value]) => [
    name,
    value && +value.toPrecision(Math.abs(value) < 1 ? 4 : 7),
  ]);
  const settings = Object.entries({ env: episode.env, run_id: episode.run_id, ...episode.run_texts });
  return h(
    ".episode",
    conversation(episode, { openingShown: true }),
    episode.board.length > 0 &&
      h(
        "section.game",
        h("h3", episode.board_is_of_branch ? "Board of this branch" : "Board"),
        board(episode),
        h("p.dim", "● in place  ○ elsewhere"),
      ),
    h(
      "aside",
      section("Metrics", metrics),
      section("Task", Object.entries({ ...episode.task_texts, task_id: episode.task_id })),
      episode.task_images.length > 0 &&
        h(
          "section",
          episode.task_images.map((number) => picture(episode, number)),
        ),
      section("Run", settings),
    ),
  );
}

// `draw` may be called again with more episodes. Those already there only get their new scores.
export function columnsView(title, isCurrent, open) {
  const [note, columns] = [h(""), h(".group")];
  const view = h("", note, columns);
  const known = new Map();
  view.draw = ({ size, start, part, episodes }) => {
    const articles = episodes.map((episode) => {
      const { file, row, advantage, messages } = episode;
      const key = JSON.stringify([file, keyOf(row.address), row.reward, messages.length]);
      if (!known.has(key)) known.set(key, column(episode, title(episode), isCurrent(episode), open));
      const scores = [
        ["reward", fixed(row.reward)],
        ["advantage", advantage !== null && signed(advantage)],
      ];
      fill(known.get(key).querySelector(".facts"), pairs(scores));
      return known.get(key);
    });
    steadily(view.parentElement, [...columns.children], () => {
      fill(note, size > episodes.length && pager(size, start, episodes.length, part));
      fill(columns, articles);
    });
  };
  return view;
}

function pager(size, start, length, part) {
  const button = (text, to, isThere) => {
    const element = h("button", { "data-key": text }, !isThere && { disabled: "" }, text);
    element.onclick = () => go({ part: to });
    return element;
  };
  const range = `${count(start + 1)}–${count(start + length)} of ${count(size)}`;
  return h(
    "p.pager",
    button("‹ Earlier", part - 1, start > 0),
    range,
    button("Later ›", part + 1, start + length < size),
  );
}

function column(episode, title, isCurrent, open) {
  const link = h("button", { title: "Open this episode" }, title);
  link.onclick = () => open(episode);
  const others = episode.turns.length - episode.line.length;
  return h(
    "article",
    { "aria-current": isCurrent },
    h(".title", link, outcome(episode.row), h("dl.facts")),
    h(
      "",
      episode.board.length > 0 && board(episode),
      others > 0 && h(".dim", `${several(others, "more turn")} in other branches`),
    ),
    conversation(episode, { openingShown: episode.tools.length === 0 && episode.first_turn === 1 }),
  );
}

function conversation(episode, { openingShown }) {
  const { messages, first_turn, turns, tools, error, notes } = episode;
  const opening = h(
    "details.opening",
    h("summary", `Opening: ${several(first_turn, "message")}, ${several(tools.length, "tool")}`),
    messages.slice(0, first_turn).map((each) => message(each, episode)),
    tools.length > 0 && h("details", h("summary", "Tools"), h("pre", JSON.stringify(tools, null, 2))),
  );
  opening.open = openingShown && first_turn <= 3;
  const played = messages
    .slice(first_turn)
    .flatMap((each) => [
      each.turn !== null && seam(each.turn + 1, turns[each.turn], episode.untrained),
      message(each, episode),
    ]);
  const noted =
    Object.keys(notes).length > 0 && h(".notes", h("h3.seam", "Notes"), h("dl.pairs", pairs(Object.entries(notes))));
  return h(".conversation", opening, played, error !== null && h("p.notice", "⚠ " + error), noted);
}

function seam(number, turn, untrained) {
  const facts = [
    turn.sampled && several(turn.sampled, "token"),
    (!turn.train || untrained) && "not trained",
    turn.untrained_tokens && `${count(turn.untrained_tokens)} under a schema, not trained`,
    turn.cached_tokens && `${count(turn.cached_tokens)} cached`,
    turn.engine_seconds >= 0.005 && `${decimals(turn.engine_seconds, 2)} s`,
    turn.reward && `reward ${signed(turn.reward)}`,
    ...Object.entries({ ...turn.sampling, max_tokens: turn.max_tokens, stop: turn.stop }).map(
      ([name, value]) => value !== null && `${name} ${JSON.stringify(value)}`,
    ),
  ];
  return h(
    "h3.seam",
    { "data-turn": number },
    `Turn ${number}`,
    h(
      "span.dim",
      facts
        .filter(Boolean)
        .map((fact) => fact.replaceAll(" ", "\u00a0"))
        .join(" · "),
    ),
    turn.faults.map((fault) => h("span.bad", "⚠ " + fault)),
  );
}

function message({ role, turn, parts }, episode) {
  const part = ({ kind, place, text, tool, matches, image }) => {
    if (kind === "image") return picture(episode, image);
    if (kind === "call") {
      const [name, rest] = [tool, " " + text].map((each) => marked(each, matches));
      // A call may match in a spelling that is not shown, such as submit("a"). Then all of it is marked.
      const isWhole = matches && name.length + rest.length === 2;
      return h("pre.call", isWhole ? h("mark", h("b", tool), " " + text) : [h("b", name), ...rest]);
    }
    const label = turn !== null && place === "prompt" ? "prefill, not the model's" : kind === "reasoning" && kind;
    const selector =
      (kind === "reasoning" ? ".reasoning" : role === "tool" ? "pre" : ".text") +
      (label && label !== kind ? ".prefill" : "");
    return h(selector, label && h("span.label", label), turn === null ? folded(text, matches) : marked(text, matches));
  };
  const body = parts.length ? parts.map(part) : h(".dim", "(empty)");
  return h(".message", { "data-role": role }, h(".role", role), h(".body", body));
}

// Returns a text's pieces, with a mark around each match of the search.
function marked(text, matches) {
  if (!matches) return [text];
  const pattern = new RegExp(`(${state.search.replace(/[\\^$.*+?()[\]{}|/]/g, "\\$&")})`, "iu");
  return text.split(pattern).map((piece, index) => (index % 2 ? h("mark", piece) : piece));
}

// A long text shows its start, and the rest on request. One that holds a match is shown whole.
function folded(text, matches) {
  const start = [...text.slice(0, 2 * FOLDED_CHARACTERS)]
    .slice(0, FOLDED_CHARACTERS)
    .join("")
    .split("\n", FOLDED_LINES)
    .join("\n");
  const rest = text.slice(start.length);
  const lines = rest.split("\n").length - 1;
  if (matches || (lines < FOLDED_LINES / 2 && rest.length < FOLDED_CHARACTERS / 2)) return marked(text, matches);
  const size = lines > 1 ? `${count(lines)} more lines` : `${count(rest.length)} more characters`;
  return [start, h("details.rest", h("summary", size), rest.replace(/^\n/, ""))];
}

// The server numbers an episode's images. One that has no number is not held in the record.
export function picture({ file, row }, image) {
  if (image === null) return h(".dim", "(an image that the record does not hold)");
  const given = Object.entries({ file, ...row.address, image }).filter(([, value]) => value !== "");
  const source = `api/episode/image?${new URLSearchParams(given)}`;
  const shown = h("img", { loading: "lazy", src: source, alt: `Image ${image + 1}` });
  return h("a.picture", { href: source, target: "_blank", title: "Open at full size" }, shown);
}

function board(episode) {
  const rows = episode.board.map(({ guess, marks, error }) => {
    if (marks === null) return h("li.refused", h("s", guess.slice(0, 24)), h("span.dim", error));
    const tiles = [...guess].map((letter, index) => {
      const [colour, sign, meaning] = MARKS[marks[index]] ?? MARKS._;
      return h(`span.tile.${colour}`, { role: "img", "aria-label": `${letter} ${meaning}`, "data-sign": sign }, letter);
    });
    return h("li", tiles);
  });
  return h("ol.board", { "aria-label": "Wordle board" }, rows);
}
