"""Says what a chat template does, and proves it with a short scripted episode in each history mode."""

import contextlib
import re
import warnings
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tokengym.environments.core.messages import Message, Reply, ToolCall
from tokengym.errors import HistoryError, TemplateError
from tokengym.sdk.records.trajectory import History
from tokengym.sdk.templates import ChatFormat, Renderer
from tokengym.sdk.templates import probes as p
from tokengym.sdk.templates.codec import Controls, unshield
from tokengym.sdk.templates.template import Template

_LOOKS_LIKE_A_TOKEN = re.compile(r"<[^<>\s'\"{}]{1,40}>|\[/?[A-Z_]{3,}\]|[\[\]]\w?~!?\w?[\[\]]")
_OPENING = [p.system(), p.user()]


class Finding(NamedTuple):
    """One line of a check's report."""

    status: Literal["ok", "warning", "fault"]
    topic: str
    text: str
    """What was found and, for a warning or a fault, what to do."""


def examine_template(
    tokenizer: Any, *, thinking_budget: int | None = None, **options: Any
) -> tuple[list[Finding], ChatFormat | None]:
    """Return what is found about a template, and its `ChatFormat`, which takes `options`.

    That is None if it refuses.
    """
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            chat_format = ChatFormat(tokenizer, **options)
            if thinking_budget:
                chat_format.check_thinking_budget()
            findings = [*_tools(chat_format), *_reasoning(chat_format), *_history(chat_format), *_seams(chat_format)]
        except TemplateError as error:
            return [Finding("fault", "template", str(error))], None
    findings += [Finding("ok", "adapted", repair.note) for repair in chat_format.style.repairs]
    if chat_format.style.rewrites_schemas:
        findings.append(Finding("ok", "adapted", "a tool's schema is spelt out where the template would drop a part"))
    if chat_format.style.altered_texts:
        altered = ", ".join(map(repr, chat_format.style.altered_texts))
        findings.append(
            Finding("warning", "text", f"The template alters {altered} in a user's text. Avoid it in tasks.")
        )
    notes = dict.fromkeys(str(warning.message) for warning in caught)
    return findings + [Finding("warning", "template", note) for note in notes], chat_format


def stand_in_tokenizer(template: str) -> Any:
    """Make a tokenizer for a template that has none.

    It has a token for each byte, and for each likely control token.
    """
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({piece: id_ for id_, piece in enumerate(alphabet)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    special = {"bos_token": "<bos>", "eos_token": "<eos>"}
    shown = ""
    with contextlib.suppress(TemplateError):  # Some tokens are only put together when the template runs.
        shown = Template(template, Controls(()), dict(special)).attempt([p.user(), p.assistant(), p.user()], [])
    backend.add_special_tokens([*special.values(), *_LOOKS_LIKE_A_TOKEN.findall(template + shown)])
    eos_token = special["eos_token"] if "eos_token" in template else None
    return SimpleNamespace(
        backend_tokenizer=backend, chat_template=template, special_tokens_map=special, eos_token=eos_token
    )


def _tools(chat_format: ChatFormat) -> Iterator[Finding]:
    style, reading, name = chat_format.style, chat_format.reading, chat_format.style.format.name
    if style.refusal:
        raise TemplateError(style.refusal)
    yield Finding("ok", "tool format", f"{name}, {reading.source}")
    yield Finding("ok", "a call", repr(style.format.render_calls([ToolCall("NAME", {"KEY": "VALUE"}, "ID")])))
    if reading.doubt and not style.writes_calls:
        yield Finding("warning", "tool format", f"{reading.doubt} Check that a rollout's report shows calls.")
    if reading.limits:
        yield Finding("warning", "values", f"The template's syntax cannot hold {'; '.join(reading.limits)}.")
    shown = {"the tool list": style.shows_tools, "calls": style.shows_calls, "results": style.shows_results}
    if missing := [part for part, is_shown in shown.items() if not is_shown]:
        yield Finding("ok", "injected", f"{', '.join(missing)}: written into the messages, as {name}")


def _reasoning(chat_format: ChatFormat) -> Iterator[Finding]:
    if chat_format.has_reasoning:
        fates = []
        for with_call, answer in ((True, "a tool result"), (False, "a user message")):
            reply, answers = _turn(0, with_call, thinks=True)
            shown = _prompt(chat_format, [*_OPENING, _message(chat_format, reply), *answers])
            fates.append(f"{'kept' if p.THOUGHT in shown else 'stripped'} after {answer}")
        yield Finding("ok", "reasoning", ", ".join(fates))
    else:
        yield Finding("ok", "reasoning", "the template knows no reasoning tags, and strips nothing")
    switch = chat_format.thinking_switch
    how = "/think and /no_think in the system message" if switch == "/think" else switch
    yield Finding("ok", "thinking", f"switched by {how}" if switch else "the template has no switch")


def _history(chat_format: ChatFormat) -> Iterator[Finding]:
    turns = [_turn(index, call, _thinks(chat_format)) for index, call in enumerate([True, True, False, True, False])]
    mode: History
    for mode in ("append", "template", "strict"):
        try:
            segments = _play(chat_format.with_history(mode), turns)
        except (HistoryError, TemplateError) as error:
            yield Finding("fault" if mode == chat_format.history else "ok", f"history {mode}", f"refuses. {error}")
        else:
            count = "one segment" if segments == 1 else f"{segments} segments"
            yield Finding("ok", f"history {mode}", f"exact; {len(turns)} turns make {count}")


def _seams(chat_format: ChatFormat) -> Iterator[Finding]:
    """Report the stop tokens, and the text that the template puts between one turn and the next."""
    stops = (f"{chat_format.codec.decode([id_])} ({id_})" for id_ in chat_format.stop_token_ids)
    yield Finding("ok", "stop tokens", ", ".join(stops))
    if chat_format.boundary.refusal:
        return
    context = chat_format.context(_OPENING, p.TOOLS)
    for with_call, topic in ((True, "boundary, tool result"), (False, "boundary, user message")):
        reply, answers = _turn(0, with_call, thinks=False)
        bridge = unshield(chat_format.boundary.bridge(context, reply.calls, answers))
        end = chat_format.codec.controls.pattern.split(bridge)[1]
        added = bridge.removeprefix(end).replace(p.RESULT, "RESULT").replace(p.FOLLOW_UP, "MESSAGE")
        yield Finding("ok", topic, f"the model's {end!r}, then {added!r}")


def _thinks(chat_format: ChatFormat) -> bool:
    """Tell whether the model reasons. It does if the template allows that, and the prompt has not already closed it."""
    after_question = p.after(_prompt(chat_format, _OPENING), p.QUESTION)
    closed = after_question.rstrip().endswith(chat_format.reasoning_tags[1])
    return chat_format.has_reasoning and chat_format.thinking is not False and not closed


def _turn(index: int, with_call: bool, thinks: bool) -> tuple[Reply, list[Message]]:
    """Make a scripted reply, and the messages that answer it."""
    calls = [ToolCall(p.TOOL_NAME, {"text": p.ARGUMENT})] if with_call else []
    reply = Reply("" if with_call else p.ANSWER, calls, p.THOUGHT if thinks else "")
    reply.number_calls(index)
    return reply, [call.result(p.RESULT) for call in calls] or [p.user(p.FOLLOW_UP)]


def _message(chat_format: ChatFormat, reply: Reply) -> Message:
    if not reply.reasoning or chat_format.style.reads_reasoning:
        return reply.to_message()
    inline = f"{chat_format.reasoning_tags[0]}\n{reply.reasoning}{chat_format.reasoning_end}{reply.content}"
    return reply.to_message() | {"content": inline}


def _prompt(chat_format: ChatFormat, messages: list[Message]) -> str:
    return unshield(chat_format.template.render(chat_format.context(messages, p.TOOLS)))


def _play(chat_format: ChatFormat, turns: list[tuple[Reply, list[Message]]]) -> int:
    """Play scripted turns, and count the segments.

    A new one starts where a prompt does not extend the earlier tokens.
    """
    renderer, history, segments = Renderer(chat_format), list(_OPENING), 1
    state, seen = renderer.open(_OPENING, p.TOOLS), None
    for reply, answers in turns:
        segments += seen is not None and not state.prompt.extends(seen)
        prompt = _prompt(chat_format, history)
        history += [_message(chat_format, reply), *answers]
        sampled = chat_format.codec.encode(_as_sampled(chat_format, reply, prompt, history), continues=True)
        state = renderer.add_sampled(state, sampled)
        state, seen = renderer.extend(state, answers), state.prompt
    return segments


def _as_sampled(chat_format: ChatFormat, reply: Reply, prompt: str, history: list[Message]) -> str:
    """Return the text that a model would have sampled for a reply.

    It is taken from the next prompt if that shows the reply whole. Otherwise it is written in the tool format.
    """
    boundary, following = chat_format.boundary, _prompt(chat_format, history)
    if following.startswith(prompt) and (end := boundary.any_stop.search(following, len(prompt))):
        own = following[len(prompt) : end.end()]
        if reply.reasoning in own:
            return own
    opening = "" if prompt.rstrip().endswith(chat_format.reasoning_tags[0]) else chat_format.reasoning_tags[0] + "\n"
    thought = opening + reply.reasoning + chat_format.reasoning_end if reply.reasoning else ""
    calls = chat_format.style.format.render_calls(reply.calls) if reply.calls else ""
    return thought + reply.content + calls + boundary.lead + (boundary.call_end if reply.calls else boundary.text_end)
