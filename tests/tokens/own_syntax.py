"""Plays a model that writes what its template does, as transformers renders it, and checks how that is read."""

import functools
import json
import random
import re
import string
import warnings

from tests.support.scripted_engine import ScriptedEngine, assert_exact
from tests.support.tokenizers import odd_split
from tests.tokens.conversations import Plan, Planned, PlannedTurn
from tests.tokens.corpus import tokenizer_with, tokens_of
from tests.tokens.tapes import Tape
from tokengym import sdk
from tokengym.environments import Opening, Reply, ToolCall
from tokengym.sdk.templates import ChatFormat
from tokengym.sdk.templates.codec import unshield
from tokengym.sdk.templates.tracing import JinjaSandbox

TEXT = {"type": "string"}
TEXTS = {"type": "array", "items": TEXT}
POINT = {"type": "object", "properties": {"label": TEXT, "size": {"type": "number"}, "tags": TEXTS}}
PROPERTIES = {
    "word": TEXT,
    "note": TEXT,
    "count": {"type": "integer"},
    "exact": {"type": "boolean"},
    "limit": {"type": ["integer", "null"]},
    "tags": TEXTS,
    "points": {"type": "array", "items": POINT},
}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": "A tool.",
            "parameters": {
                "type": "object",
                "properties": {key: schema | {"description": "A value."} for key, schema in PROPERTIES.items()},
                "required": [],
            },
        },
    }
    for name in ("look_up", "submit-guess")
]
USER = {"role": "user", "content": "Question."}
_PART = re.compile(r"<[^<>\s]+>|\[/?\w+\]|\w+|.", re.DOTALL)
_MARKER = re.compile(r"<[^<>\n]+>|\[/?[A-Z_]+\]")


def _as_json(calls):
    return [json.dumps({"name": call.name, "arguments": call.arguments}) for call in calls]


def _as_python(calls):
    return [f"{call.name}({', '.join(f'{k}={v!r}' for k, v in call.arguments.items())})" for call in calls]


# The templates that leave a call to the assistant's text, with their models' syntax.
IN_TEXT = {
    "granite-3.3": lambda calls: f"<|tool_call|>[{', '.join(_as_json(calls))}]",
    "phi4_mini": lambda calls: f"<|tool_call|>[{', '.join(_as_json(calls))}]<|/tool_call|>",
    "smollm3": lambda calls: "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in _as_json(calls)),
    "lfm2": lambda calls: f"<|tool_call_start|>[{', '.join(_as_python(calls))}]<|tool_call_end|>",
}


class Model:
    def __init__(self, name, tokenizer, **options):
        """Raises TemplateError if the template is refused."""
        self.name, self.tokenizer, self.options = name, tokenizer, options
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            self.format = ChatFormat(tokenizer, **options)
            Tape(self.format, [USER], TOOLS)
        self.most_calls = 1 if self.format.style.one_call_a_turn else 2

    def render(self, messages, *, prompt):
        context = self.format.context(messages, TOOLS)
        shown = json.loads(unshield(json.dumps(context.messages, ensure_ascii=False)))
        return self.tokenizer.apply_chat_template(
            shown, tools=context.tools or None, add_generation_prompt=prompt, tokenize=False
        )

    @functools.cached_property
    def _bare_template(self):
        return JinjaSandbox().from_string(self.tokenizer.chat_template)

    @functools.cached_property
    def _prompt(self):
        return self.render([USER], prompt=True).rpartition("Question.")[2]

    def says(self, reply):
        """The text and the stop token of a turn with no reasoning."""
        boundary, style = self.format.boundary, self.format.style
        reply.number_calls(0)
        if reply.calls and not style.writes_calls:
            write = next(write for family, write in IN_TEXT.items() if family in self.name.lower())
            return write(reply.calls), boundary.text_end
        answers = [call.result("Result.") for call in reply.calls] or [USER | {"content": "More."}]
        if reply.calls and not style.shows_calls:
            messages = [USER, reply.to_message() | {"content": None}]  # `apply_chat_template` would drop the null.
            shown = self._bare_template.render(messages=messages)
        else:
            shown = self.render([USER, reply.to_message(), *answers], prompt=True)
        prompt, turn = _PART.findall(self._prompt), _PART.findall(shown.rpartition("Question.")[2])
        opening, closing = self.format.reasoning_tags
        if self._prompt.endswith(opening):
            prompt = _PART.findall(self._prompt.removesuffix(opening))
        start = next((n for n, (a, b) in enumerate(zip(prompt, turn, strict=False)) if a != b), len(prompt))
        ends = "|".join(map(re.escape, {boundary.call_end} if reply.calls else {boundary.text_end}))
        text = re.sub(rf"\A\s*(?:{re.escape(opening)})?\s*{re.escape(closing)}", "", "".join(turn[start:]))
        found = re.search(ends, text)
        text, stop = (text[: found.start()], found[0]) if found else (text, boundary.text_end)
        return text, stop if stop in boundary.stop_tokens else min(boundary.other_ends - {boundary.call_end})

    def play(self):
        """A call, then parallel calls where the template has them, then an answer."""
        first = ToolCall("look_up", {"word": "é 日本語", "count": 3})
        others = [ToolCall("submit-guess", {"tags": ["a", "b"], "exact": True}), ToolCall("look_up", {"word": "12"})]
        replies = [Reply(calls=[first]), Reply(calls=others[: self.most_calls]), Reply("It is so.")]
        said = [self.says(reply) for reply in replies]
        turns = [
            PlannedTurn(reply, [call.result(f"Result {index}.") for call in reply.calls], "stop")
            for index, reply in enumerate(replies)
        ]
        opening, closing = self.format.reasoning_tags
        rng = random.Random(0)

        def sample(_, request):
            text, stop = said[len(engine.log)]
            is_open = self.tokenizer.decode(request.prompt_ids).rstrip().endswith(opening)
            assert self.tokenizer.convert_tokens_to_ids(stop) in request.stop_token_ids
            ids = odd_split(self.tokenizer, f"Hm.{closing}{text}" if is_open else text, rng)
            assert set(request.stop_token_ids).isdisjoint(ids)
            return [*ids, self.tokenizer.convert_tokens_to_ids(stop)]

        class Task(Planned):
            plan = Plan([USER], turns)

            def start(self):
                return Opening(super().start().messages, TOOLS)

        engine = ScriptedEngine(self.tokenizer, sample)
        policy = sdk.Policy(engine, tokenizer=self.tokenizer, **self.options)
        (episode,) = episodes = sdk.rollout(Task, policy, [{}], seed=0, max_context=10**6)
        assert (episode.stop_reason, len(episode.turns), len(episode.segments)) == ("done", 3, 1), episode.error
        assert episode.messages[-1]["content"] == "It is so."
        assert_exact(episodes, engine.log)
        prompts = [self.tokenizer.decode(exchange.request.prompt_ids) for exchange in engine.log]
        history = [USER]
        for prompt, turn in zip(prompts[1:], turns, strict=False):
            history += [turn.reply.to_message(), *turn.answers]
            result = turn.answers[-1]["content"]
            assert prompt.rpartition(result)[1:] == self.render(history, prompt=True).rpartition(result)[1:]
        assert "submit-guess" in prompts[0]
        assert "<TOOLCALL>" not in prompts[0] or "<TOOLCALL>" in self.tokenizer.chat_template
        return episode

    def check_random_calls(self, count, seed=0):
        """Every value is read back, but for the kinds that the format says it cannot hold."""
        rng, limits = random.Random(seed), self.format.reading.limits
        written = self.says(Reply(calls=[ToolCall("look_up", {"word": "w", "count": 1})]))[0]
        markers = {*_MARKER.findall(written), *self.format.reasoning_tags} - {'<|"|>'}
        markers = sorted(marker for marker in markers if not self.format.boundary.any_stop.search(marker))
        if "the end of a call in a string" in limits:
            markers = [f"a {marker} b" for marker in markers]
        kinds = {
            "": [*"ab{}[],:=()é😀日", "true", "7", "a b"],
            "quotes in a string": ['"', "'"],
            "a backslash in a string": ["\\", "\\n"],
            "lines in a string": ["a\nb", "a\n\n\tb", "<", "&"],
            "white space around a string": [" ", "\n"],
            "its own markers in a string": markers,
        }
        pieces = [piece for kind, some in kinds.items() if kind not in limits for piece in some]

        def value(schema):
            if schema["type"] == "object":
                keys = rng.sample(sorted(schema["properties"]), rng.randint(1, 3))
                return {key: value(schema["properties"][key]) for key in keys}
            return {
                "string": lambda: "".join(rng.choices(pieces, k=rng.randint("an empty string" in limits, 6))),
                "array": lambda: [value(schema["items"]) for _ in range(rng.randint("an empty list" in limits, 2))],
                "integer": lambda: rng.randint(-(10**12), 10**12),
                "number": lambda: rng.uniform(-1, 1) * 10 ** rng.randint(-9, 20),
                "boolean": lambda: rng.random() < 0.5,
            }.get(str(schema["type"]), lambda: 5 if "null" in limits else rng.choice([None, 5]))()

        for _ in range(count):
            calls = [
                ToolCall(rng.choice(TOOLS)["function"]["name"], value(TOOLS[0]["function"]["parameters"]))
                for _ in range(rng.randint(1, self.most_calls))
            ]
            text = self.says(Reply(calls=calls))[0]
            read = sdk.parse_reply(self.format.boundary.unframed(text), self.format.style.format, TOOLS)
            found = [(call.name, call.arguments) for call in read.calls]
            assert (found, read.errors, read.content) == ([(c.name, c.arguments) for c in calls], [], ""), text


def renamer(seed):
    """Puts a random word in each marker of a text, in place of the first one."""
    rng = random.Random(seed)
    words = {word: word for word in ("system", "user", "assistant", "tool", "s", "ifm")}  # Joined from parts.
    starts = r"(?<=<)|(?<=</)|(?<=<\|)|(?<=<\|/)|(?<=\N{FULLWIDTH VERTICAL LINE})"
    pattern = re.compile(rf"(?:{starts})[A-Za-z][\w▁]*|(?:(?<=\[)|(?<=\[/))[A-Z_]{{4,}}(?=[\]\[])")

    def new_word(found):
        word = "".join(rng.choices(string.ascii_lowercase, k=rng.randint(4, 12)))
        return words.setdefault(found[0], word.upper() if found[0].isupper() else word)

    return functools.partial(pattern.sub, new_word)


def check(name, source, *, calls, seeds):
    """Play the template, and read its random calls; then the same with its markers renamed, once for each seed."""
    eos, tokens = tokens_of(name, source)
    model = Model(name, tokenizer_with(source, eos, tokens))
    model.play()
    model.check_random_calls(calls)
    for seed in seeds if model.format.style.writes_calls else ():
        rename = renamer(f"{name} {seed}")
        other = Model(name, tokenizer_with(rename(source), rename(eos), list(map(rename, tokens))))
        assert other.format.tool_format == "derived" or model.format.tool_format == "llama3_json"  # It has no markers.
        assert other.format.reading.limits == model.format.reading.limits
        if model.format.reasoning_tags[1] in re.sub(r"(?s)\{#.*?#\}", "", source):
            opening, closing = map(rename, model.format.reasoning_tags)
            found = other.format.reasoning_tags
            assert found[1] == closing and (opening in found[0] or opening.startswith(found[0]))
        other.play()
        other.check_random_calls(calls, seed)
    return model
