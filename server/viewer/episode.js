// An episode's heading, conversation and board, and a group's episodes side by side.

import { count, fixed, h, outcome, pairs, plain, several, signed } from "./dom.js";

const MARKS = { G: ["green", "●", "in place"], Y: ["yellow", "○", "elsewhere"], _: ["grey", "", "absent"] };

export function heading({ row, advantage, on_policy }) {
  return [
    h("h2", row.task),
    outcome(row),
    h(
      "dl.facts",
      pairs([
        ["reward", fixed(row.reward, 3)],
        ["advantage", advantage !== null && signed(advantage)],
        ["group", String(row.group)],
        ["sample", String(row.sample)],
        ["tokens", on_policy ? "exact" : "not exact"],
      ]),
    ),
  ];
}

export function conversationView(episode) {
  const section = (title, entries) =>
    entries.length > 0 && h("section", h("h3", title), h("dl.pairs", pairs(entries.map(([k, v]) => [k, plain(v)]))));
  const metrics = Object.entries(episode.metrics).map(([name, value]) => [name, value && +value.toFixed(4)]);
  const settings = Object.entries({ env: episode.env, run_id: episode.run_id, ...episode.run });
  return h(
    ".episode",
    conversation(episode, { openingShown: true }),
    h(
      "aside",
      episode.board.length > 0 && h("section", h("h3", "Board"), board(episode), h("p.dim", "● in place  ○ elsewhere")),
      section("Metrics", metrics),
      section("Task", Object.entries({ ...episode.task, task_id: episode.task_id })),
      section("Run", settings),
    ),
  );
}

export function groupView({ size, episodes }, selected, open) {
  const columns = episodes.map((episode) => {
    const { row, advantage } = episode;
    const link = h("button", { title: "Open this episode" }, `Sample ${row.sample}`);
    link.onclick = () => open(row.number);
    const scores = [
      ["reward", fixed(row.reward)],
      ["advantage", advantage !== null && signed(advantage)],
    ];
    return h(
      "article",
      { "aria-current": row.number === selected },
      h(".title", link, outcome(row), h("dl.facts", pairs(scores))),
      h("", episode.board.length > 0 && board(episode)),
      conversation(episode, { openingShown: false }),
    );
  });
  const note = size > episodes.length && h("p.notice", `Showing ${episodes.length} of this group's ${count(size)}.`);
  return h("", note, h(".group", columns));
}

function conversation({ messages, first_turn, turns, tools, error }, { openingShown }) {
  const opening = h(
    "details.opening",
    h("summary", `Opening: ${several(first_turn, "message")}, ${several(tools.length, "tool")}`),
    messages.slice(0, first_turn).map(message),
    tools.length > 0 && h("details", h("summary", "Tools"), h("pre", JSON.stringify(tools, null, 2))),
  );
  opening.open = openingShown && first_turn <= 3;
  let turn = 0;
  const played = messages
    .slice(first_turn)
    .flatMap((each) => (each.role === "assistant" ? [seam(turn + 1, turns[turn++]), message(each)] : [message(each)]));
  return h(".conversation", opening, played, error !== null && h("p.notice", "⚠ " + error));
}

function seam(number, turn = {}) {
  const sampled = (turn.spans ?? []).reduce((sum, span) => sum + span.end - span.start, 0);
  const facts = [
    sampled && several(sampled, "token"),
    turn.cached_tokens && `${count(turn.cached_tokens)} cached`,
    turn.engine_seconds >= 0.005 && `${fixed(turn.engine_seconds)} s`,
    turn.reward && `reward ${signed(turn.reward)}`,
  ];
  const faults = [
    turn.malformed_calls && `${turn.malformed_calls} malformed`,
    turn.finish_reason === "length" && "cut off",
    turn.missing_stop_token && "no stop token",
  ];
  return h(
    "h3.seam",
    `Turn ${number}`,
    h("span.dim", facts.filter(Boolean).map((fact) => fact.replaceAll(" ", "\u00a0")).join(" · ")),
    faults.filter(Boolean).map((fault) => h("span.bad", "⚠ " + fault)),
  );
}

function message({ role, name, reasoning, content, calls }) {
  return h(
    ".message",
    { "data-role": role },
    h(".role", { title: name }, role),
    h(
      ".body",
      reasoning && h(".reasoning", h("span.label", "reasoning"), reasoning),
      content && h(role === "tool" ? "pre" : ".text", content),
      calls.map((call) => h("pre.call", h("b", call.name), " " + call.arguments)),
      !reasoning && !content && calls.length === 0 && h(".dim", "(empty)"),
    ),
  );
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
