import copy
import functools

from tests.support.tokenizers import continuation_ids
from tests.tokens.conversations import TOOLS
from tests.tokens.families import tokenizer_for
from tokengym import sdk
from tokengym.sdk.templates import ChatFormat, Renderer
from tokengym.testing import ScriptedEngine, assert_exact

CALL = '<TOOLCALL>[{"name": "submit_guess", "arguments": {"word": "crane"}}]</TOOLCALL>'


def user(text):
    return {"role": "user", "content": text}


def system(text):
    return {"role": "system", "content": text}


class Tape:
    """Keeps a renderer's latest state, so that a test reads as a list of steps."""

    def __init__(self, chat_format, messages, tools=None, token_ids=None):
        self.chat_format, self.renderer = chat_format, Renderer(chat_format)
        is_new = token_ids is None
        self.state = self.renderer.open(messages, tools) if is_new else self.renderer.resume(messages, tools, token_ids)

    @property
    def prompt_ids(self):
        return self.state.prompt.ids()

    @property
    def in_reasoning(self):
        return self.renderer.in_reasoning(self.state)

    def add_sampled(self, ids):
        self.state = self.renderer.add_sampled(self.state, ids)

    def close_reasoning(self):
        self.state = self.renderer.close_reasoning(self.state)

    def end_turn(self):
        self.state, reply = self.renderer.parse(self.state)
        return reply

    def add_messages(self, messages):
        self.state = self.renderer.extend(self.state, messages)

    def fork(self):
        return copy.copy(self)


@functools.cache
def format_for(name, history="append", thinking=None):
    return ChatFormat(tokenizer_for(name), history=history, thinking=thinking)


def opened(name, history="append", thinking=None, messages=None, tools=TOOLS):
    return Tape(format_for(name, history, thinking), messages or [user("Go.")], tools)


def say(tape, text):
    """Sample `text`, which spells its own stop token, and end the turn."""
    ids = continuation_ids(tape.chat_format.tokenizer, text)
    tape.add_sampled(ids)
    return tape.end_turn()


def shown(tape):
    return tape.chat_format.tokenizer.decode(tape.prompt_ids)


def played(name, script, agent, **options):
    """The record of an agent on a template. Each text in `script` spells its own stop token."""
    tokenizer = tokenizer_for(name)
    engine = ScriptedEngine(
        [continuation_ids(tokenizer, line) if isinstance(line, str) else line for line in script], tokenizer
    )
    (episode,) = sdk.rollout(None, engine.policy(**options), agent=agent)
    assert_exact([episode], engine.log)
    return episode


def chatting(turns, *answers):
    async def agent(episode):
        context = episode.open([user("Go.")], TOOLS)
        for _ in range(turns):
            turn = await episode.sample(context)
            context = turn.then(*([call.result("ok") for call in turn.reply.calls] or answers or [user("More.")]))
        return 0

    return agent


def trained(segment, tokenizer):
    return tokenizer.decode([id_ for id_, mask in zip(segment.token_ids, segment.loss_mask, strict=True) if mask])
