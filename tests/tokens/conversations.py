"""Plays seeded random conversations through `sdk.rollout`, and judges them by transformers' own rendering."""

import copy
import functools
import json
import random
import re
import warnings
from typing import ClassVar, NamedTuple

from tests.support.processes import ROOT
from tests.support.scripted_engine import ScriptedEngine, assert_exact
from tests.support.tokenizers import continuation_ids, odd_split
from tokengym import sdk
from tokengym.environments.core.environment import Environment
from tokengym.environments.core.messages import Opening, Reply, Step, ToolCall
from tokengym.sdk.templates import ChatFormat, Renderer
from tokengym.sdk.templates.codec import unshield
from tokengym.sdk.types import Generation

DOCS = ROOT / "docs" / "templates.md"
WORDS = ["the", "crane", "secret", "word", "é", "日本語", "🙂", '"quoted"', "a\nb", "x  y", "{1: [2]}", "3 < 4", "\\n"]
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": f"Does {name}.",
            "parameters": {
                "type": "object",
                "properties": {"word": {"type": "string", "description": "A word."}, "count": {"type": "integer"}},
                "required": ["word"],
            },
        },
    }
    for name in ("submit_guess", "look_up")
]


class PlannedTurn(NamedTuple):
    reply: Reply
    answers: list
    ending: str
    """`stop`, `missing` (the engine drops the stop token) or `cut` (at the token limit)."""


class Plan(NamedTuple):
    opening: list
    turns: list


def make_plan(seed, chat_format, *, rough):
    """Calls, parallel calls, plain answers and user turns after results. `rough` adds turns that do not end well."""
    rng = random.Random(seed)
    serial = iter(range(1000))

    def text():
        return " ".join([f"text{next(serial):03}", *rng.sample(WORDS, 3), "end"])

    opening = [{"role": role, "content": text()} for role in ("system", "user")[seed % 2 :]]
    kinds = ["call", "text", "call", rng.choice(["calls", "call and user"]), "calls", "text"][: 4 + seed % 3]
    rng.shuffle(kinds)
    thinks = chat_format.has_reasoning and chat_format.thinking is not False and seed % 3 != 2
    turns = []
    for index, kind in enumerate(kinds):
        count = {"text": 0, "calls": 1 if chat_format.style.one_call_a_turn else 2}.get(kind, 1)
        calls = [
            ToolCall(rng.choice(TOOLS)["function"]["name"], {"count": index, "word": rng.choice(WORDS[:7])})
            for _ in range(count)
        ]
        reply = Reply("" if calls else text(), calls, text() if thinks else "")
        reply.number_calls(index)
        answers = [call.result(text()) for call in calls]
        answers += [{"role": "user", "content": text()}] if kind in ("text", "call and user") else []
        ending = rng.choice(["stop", "stop", "missing", "cut" if kind == "text" else "stop"]) if rough else "stop"
        turns.append(PlannedTurn(reply, answers, ending))
    return Plan(opening, turns)


class Reference:
    """`apply_chat_template`, on messages that are changed only where the template cannot take them as they are."""

    def __init__(self, chat_format):
        self.format = chat_format
        self.tokenizer = chat_format.tokenizer

    def text(self, messages, *, prompt=True):
        chat_format, style = self.format, self.format.style
        context = chat_format.context(messages, TOOLS)
        shown = json.loads(unshield(json.dumps(context.messages, ensure_ascii=False)))
        if style.shows_tools and style.shows_calls and not style.repairs and chat_format.thinking is None:
            assert shown == [_with_argument_objects(message) for message in messages]
        if "message['tools']" in chat_format.template.source:
            system = shown.pop(0) if shown[0]["role"] == "system" else {"role": "system", "content": ""}
            shown.insert(0, system | {"tools": json.dumps([tool["function"] for tool in TOOLS])})
        return self.tokenizer.apply_chat_template(
            shown,
            tools=context.tools or None,
            add_generation_prompt=prompt,
            tokenize=False,
            **{name: value for name, value in chat_format.template.variables.items() if "thinking" in name},
        )

    def ids(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def turn(self, history, planned):
        """The turn's text and stop token: the template's own, where it shows the turn after its prompt."""
        chat_format, reply = self.format, planned.reply
        prompt = self.text(history)
        stops = "|".join(map(re.escape, chat_format.boundary.stop_tokens))
        said = [*history, reply.to_message()]
        for shown in (self.text(said + planned.answers), self.text(said, prompt=False)):
            found = re.match(f"(.*?)({stops})", shown[len(prompt) :], re.DOTALL)
            if (
                shown.startswith(prompt)
                and found
                and reply.reasoning in found[1]
                and self._reads(prompt, found[1], reply)
            ):
                return found.groups()
        opening, tool_format = chat_format.reasoning_tags[0], chat_format.style.format
        text = "" if reply.calls else chat_format.boundary.head
        if prompt.rstrip().endswith(opening):
            text = reply.reasoning + chat_format.reasoning_end
        elif reply.reasoning and not tool_format.framing:
            text = f"{opening}\n{reply.reasoning}{chat_format.reasoning_end}"
        text += reply.content + tool_format.render_calls(reply.calls)
        if reply.calls:
            return text + chat_format.boundary.lead * (not tool_format.framing), chat_format.boundary.call_end
        stop = chat_format.boundary.text_end
        return text + chat_format.boundary.lead, stop if stop in chat_format.boundary.stop_tokens else "<|return|>"

    def _reads(self, prompt, text, reply):
        is_open = prompt.rstrip().endswith(self.format.reasoning_tags[0])
        read = sdk.parse_reply(
            self.format.boundary.unframed(text), self.format.style.format, TOOLS, in_reasoning=is_open
        )
        return reply.content == read.content and _calls(read) == _calls(reply)


def _calls(reply):
    return [(call.name, call.arguments) for call in reply.calls]


def _with_argument_objects(message):
    message = copy.deepcopy(message)
    for call in message.get("tool_calls", ()):
        call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    return message | ({"thinking": message["reasoning_content"]} if "reasoning_content" in message else {})


class Planned(Environment):
    plan: ClassVar[Plan]
    blocking = False

    def start(self):
        self.turns = list(self.plan.turns)
        return Opening(self.plan.opening, TOOLS)

    def step(self, reply):
        planned = self.turns.pop(0)
        assert (_calls(reply), reply.errors) == (_calls(planned.reply), [])
        return Step(planned.answers, done=not self.turns)


@functools.lru_cache(maxsize=3)  # probing a template takes longer than playing on it
def _player(chat_format, history):
    engine = ScriptedEngine(chat_format.tokenizer, [])
    return engine, engine.policy(history=history, thinking=chat_format.thinking)


def play(chat_format, history, plan, generations):
    """The record, and the prompts that the engine was sent."""
    engine, policy = _player(chat_format, history)
    engine.script, engine.log = generations, []
    Planned.plan = plan
    episodes = sdk.rollout(Planned, policy, [{}], seed=0, max_context=10**6, on_length="continue")
    assert_exact(episodes, engine.log)
    return episodes[0], [exchange.request.prompt_ids for exchange in engine.log]


def script(reference, plan, rng=None):
    """What the engine samples for each turn, in odd splits if there is an `rng`."""
    tokenizer, history, generations = reference.tokenizer, list(plan.opening), []
    for planned in plan.turns:
        text, stop = reference.turn(history, planned)
        if planned.ending == "cut":
            text = text[: text.index(" ", text.index("text"))]
        ids = odd_split(tokenizer, text, rng) if rng else continuation_ids(tokenizer, text)
        ids += [tokenizer.convert_tokens_to_ids(stop)] if planned.ending == "stop" else []
        logprobs = [-1 / (len(generations) + index + 1) for index in range(len(ids))]
        generations.append(Generation(ids, logprobs, "length" if planned.ending == "cut" else "stop"))
        history += [planned.reply.to_message(), *planned.answers]
    return generations


def check_append(reference, plan, generations):
    """Each prompt is the last one, the sampled IDs, and the end of the template's rendering of the new messages."""
    chat_format = reference.format
    episode, prompts = play(chat_format, "append", plan, generations)
    assert (episode.stop_reason, len(episode.segments)) == ("done", 1), episode.error
    history = list(plan.opening)
    assert prompts[0] == reference.ids(reference.text(history))
    for planned, sampled, before, prompt in zip(plan.turns, generations, prompts, prompts[1:], strict=False):
        history += [planned.reply.to_message(), *planned.answers]
        seen = before + sampled.token_ids
        assert prompt[: len(seen)] == seen
        added, expected = prompt[len(seen) :], reference.ids(reference.text(history))
        if planned.ending != "stop" and (lead := chat_format.boundary.lead):
            lead_ids = continuation_ids(reference.tokenizer, lead)
            added = added[len(lead_ids) :] if added[: len(lead_ids)] == lead_ids else added
        assert added == expected[-len(added) :]
        # Nothing is left out between the turn's end and what was added, and nothing of the turn is said again.
        ends = {*chat_format.stop_token_ids, chat_format.codec.ids[chat_format.boundary.text_end]}
        assert (expected[-len(added) - 1] if planned.ending == "stop" else added[0]) in ends
        text = chat_format.codec.decode(added)
        assert re.findall(r"text\d+", text)[-len(planned.answers) :] == [
            answer["content"].split()[0] for answer in planned.answers
        ]
        assert not any(said and said.split()[0] in text for said in (planned.reply.content, planned.reply.reasoning))
    return prompts


def served_prompts(reference, plan):
    """The template's prompt for each turn. Where it has no field for reasoning, it gets the text as it was sampled."""
    chat_format, history = reference.format, list(plan.opening)
    opening, closing = chat_format.reasoning_tags
    for planned in plan.turns:
        prompt, (text, _) = reference.text(history), reference.turn(history, planned)
        yield reference.ids(prompt)
        message = planned.reply.to_message()
        if closing in text and not chat_format.style.reads_reasoning:
            text = opening + prompt.rpartition(opening)[2] + text if prompt.rstrip().endswith(opening) else text
            if planned.reply.calls and chat_format.style.shows_calls:
                message["content"] = text.partition(closing)[0] + closing
            else:
                message = {"role": "assistant", "content": chat_format.boundary.unframed(text)}
        history += [message, *planned.answers]


class Outcome(NamedTuple):
    segments: int
    """In `template` mode, with canonical splits."""
    refusal: str
    """Why `strict` refused, if it did."""
    prompts_compared: int
    """Later prompts that the template leaves unchanged, and whose IDs are therefore `apply_chat_template`'s."""


def check_conversation(reference, seed):
    """Raises if any mode is wrong."""
    chat_format, decode = reference.format, reference.format.codec.decode
    rng = random.Random(seed)
    rough = make_plan(seed, chat_format, rough=True)
    check_append(reference, rough, script(reference, rough, rng))

    plan = make_plan(seed, chat_format, rough=False)
    expected = list(served_prompts(reference, plan))
    odd, canonical = script(reference, plan, rng), script(reference, plan)
    appended = check_append(reference, plan, odd)

    for sampled in (odd, canonical):
        episode, prompts = play(chat_format, "template", plan, sampled)
        assert episode.stop_reason == "done", episode.error
        assert prompts == expected
        steps = zip(expected, sampled, expected[1:], strict=False)
        extends = [new[: len(old + said.token_ids)] == old + said.token_ids for old, said, new in steps]
        assert len(episode.segments) == 1 + extends.count(False)
    unchanged = [*extends, False].index(False)
    assert play(chat_format, "append", plan, canonical)[1][: 1 + unchanged] == expected[: 1 + unchanged]

    strict, prompts = play(chat_format, "strict", plan, odd)
    same = [decode(ours) == decode(theirs) for ours, theirs in zip(appended, expected, strict=True)]
    reached = [*same, False].index(False)
    assert prompts == appended[:reached]
    assert strict.stop_reason == "done" if all(same) else f"turn {reached + 1} " in strict.error
    _assert_replayed(chat_format, plan, odd)
    refusal = "" if all(same) else _change(chat_format, decode(appended[reached]), decode(expected[reached]))
    return Outcome(len(episode.segments), refusal, unchanged)


def _assert_replayed(chat_format, plan, generations):
    """No prompt needs the slow path, which renders the template plainly."""
    for history in ("append", "template"):
        renderer = Renderer(chat_format.with_history(history))
        state = renderer.open(plan.opening, TOOLS)
        for planned, sampled in zip(plan.turns[:-1], generations, strict=False):
            state = renderer.extend(renderer.add_sampled(state, sampled.token_ids), planned.answers)
    assert chat_format.template.untraced == 0


def _change(chat_format, ours, theirs):
    if set(re.findall(r"text\d+", ours)) - set(re.findall(r"text\d+", theirs)):
        return "drops reasoning" if chat_format.has_reasoning else "drops text"
    if any(ours.count(tag) != theirs.count(tag) for tag in chat_format.reasoning_tags):
        return "changes reasoning tags"
    return "changes earlier text"


def table_row(name, tokenizer, seeds=range(3), thinking=None):
    """Check a template, and give its row of the table in the docs."""
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        reference = Reference(ChatFormat(tokenizer, thinking=thinking))
    outcomes = [check_conversation(reference, seed) for seed in seeds]
    style = reference.format.style
    parts = {"list": style.shows_tools, "calls": style.shows_calls, "results": style.shows_results}
    refusals = [outcome.refusal for outcome in outcomes if outcome.refusal]
    cells = (
        f"{name} (`{reference.format.tool_format}`)",
        ", ".join(part for part, is_shown in parts.items() if not is_shown) or "-",
        "exact",
        sum(outcome.segments for outcome in outcomes),
        f"refuses {len(refusals)}: {', '.join(sorted(set(refusals)))}" if refusals else "exact",
        sum(outcome.prompts_compared for outcome in outcomes),
    )
    return f"| {' | '.join(map(str, cells))} |"


def assert_in_docs(row):
    """Templates with the same results share a row there."""
    template, results = row.removeprefix("| ").split(" | ", 1)
    rows = [line.removeprefix("| ").partition(" | ") for line in DOCS.read_text().splitlines()]
    assert any(template in names.split("; ") and rest == results for names, _, rest in rows), (
        f"{DOCS.name} lacks this row:\n{row}"
    )
