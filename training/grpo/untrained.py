"""A small model and its tokenizer, made on the spot for one environment.

The tokenizer has a token for each byte, so it can spell anything, and one for each stretch of text that the
environment repeats. What varies, such as a guess or its feedback, is spelt out, so the model can see its letters.
"""

import inspect
import json
import random
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedTokenizerFast
from transformers.utils.chat_template_utils import render_jinja_template

from tokengym import sdk
from tokengym.environments import Reply
from tokengym.errors import UsageError, unknown_name

_START, _END = "<|assistant|>", "<|end|>"
_EPISODES = 200
_MAX_STRETCHES = 2000

CHAT_TEMPLATE = """\
{%- if tools %}
    {{- 'tools: ' ~ tools | tojson ~ '\\n' }}
{%- endif %}
{%- for message in messages %}
    {%- if message.role == 'assistant' %}
        {{- '<|assistant|>' ~ (message.content or '') }}
        {%- for call in message.tool_calls or [] %}
            {%- set arguments = call.function.arguments %}
            {{- '<tool_call>{"name": ' ~ call.function.name | tojson ~ ', "arguments": ' }}
            {{- (arguments if arguments is string else arguments | tojson) ~ '}</tool_call>' }}
        {%- endfor %}
        {{- '<|end|>' }}
    {%- else %}
        {{- message.role ~ ': ' ~ message.content ~ '\\n' }}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|assistant|>' }}
{%- endif %}
"""


def make_model(architecture: dict[str, Any], tokenizer: Any) -> Any:
    """Return a model with random weights. `architecture` has a transformers `model_type` and its config values."""
    values = dict(architecture)
    model_type = values.pop("model_type", "llama")
    if model_type not in CONFIG_MAPPING:
        raise unknown_name("untrained.model_type", model_type, CONFIG_MAPPING.keys())
    config_class = CONFIG_MAPPING[model_type]
    known = {*inspect.signature(config_class).parameters, *config_class().to_dict()}
    for key in values.keys() - known:
        raise unknown_name(f"{model_type} setting", key, known)
    tokens = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    tokens |= {"bos_token_id": None, "pad_token_id": None}
    try:
        if "vision_config" not in values:
            return AutoModelForCausalLM.from_config(config_class(**tokens | values))
        values["text_config"] = tokens | values.get("text_config", {})
        return AutoModelForImageTextToText.from_config(config_class(**{"pad_token_id": None} | values))
    except Exception as error:
        raise UsageError(f"`untrained` does not describe a {model_type} model: {error}") from error


def make_tokenizer(play: Callable[..., sdk.Batch]) -> Any:
    """Build a tokenizer from the episodes that `play(policy, tasks=)` returns.

    Besides the solver's, it reads those of a clumsy player, so that it also covers the environment's error messages.
    """
    episodes = list(play(sdk.Policy.solver(), tasks=_EPISODES))
    if all(episode.reward is None for episode in episodes):
        raise UsageError(f"A tokenizer is made from the solver's episodes, and all failed: {episodes[0].error}")
    draft = _tokenizer_for(episodes)
    replies = re.findall(f"{re.escape(_START)}(.*?{re.escape(_END)})", "".join(map(_render, episodes)), re.DOTALL)
    clumsy = sdk.Policy(engine=_ClumsyPlayer(draft(replies)["input_ids"]), tokenizer=draft)
    return _tokenizer_for([*episodes, *play(clumsy, tasks=_EPISODES, max_tokens=None, max_context=None)])


class _ClumsyPlayer(sdk.Engine):
    """Repeats the solver's replies at random, often with a token doubled or swapped for its neighbour."""

    def __init__(self, replies: list[list[int]]) -> None:
        self._replies = replies

    async def generate(self, request: sdk.Request) -> sdk.Generation:
        rng = random.Random(request.seed)
        ids = list(rng.choice(self._replies))
        if len(ids) > 3 and rng.random() < 0.5:
            at = rng.randrange(1, len(ids) - 2)
            ids[at : at + 1] = rng.choice([[], [ids[at]] * 2, [ids[max(1, at - 1)]]])
        cut = ids[: request.max_tokens]
        return sdk.Generation(cut, [0.0] * len(cut), "stop" if cut == ids else "length")


def _tokenizer_for(episodes: list[sdk.Trajectory]) -> Any:
    stretches = Counter(stretch for episode in episodes for stretch in set(_stretches(episode)))
    # Their parts make it cheap to spell a text that differs only in a number, or that is new but for its words.
    parts = Counter(
        part
        for text, count in stretches.items()
        for part in {*re.split(r"\d+", text), *(re.findall(r" \w+", text) if count == 1 else ())} - {text}
    )
    counts = stretches + parts
    repeated = sorted((text for text in counts if counts[text] > 1 and len(text) > 1), key=lambda t: (-counts[t], t))
    return _tokenizer_with(repeated[:_MAX_STRETCHES])


def _tokenizer_with(stretches: Iterable[str]) -> Any:
    # With equal scores a unigram model takes the fewest tokens, and needs none of BPE's half-merged ones.
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    pieces = [*sorted(to_bytes.alphabet()), *(to_bytes.pre_tokenize_str(text)[0][0] for text in stretches)]
    tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces]))
    tokenizer.pre_tokenizer, tokenizer.decoder = to_bytes, decoders.ByteLevel()
    tokenizer.add_special_tokens([_START, _END])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=_END, chat_template=CHAT_TEMPLATE)


def _render(episode: sdk.Trajectory) -> str:
    (text,), _ = render_jinja_template([episode.messages], tools=episode.tools, chat_template=CHAT_TEMPLATE)
    return str(text)


def _stretches(episode: sdk.Trajectory) -> Iterator[str]:
    """Yield the episode's text, split at control tokens and, after the opening, at the values in calls and results."""
    opening, *rest = re.split(f"{re.escape(_START)}|{re.escape(_END)}", _render(episode))
    yield opening
    values = "|".join(map(re.escape, set(_values(episode))))
    for text in rest[:-1]:  # the model never sees what follows its last turn
        yield from re.split(f"(?<=[\"'])(?:{values})(?=[\"'])", text) if values else [text]


def _values(episode: sdk.Trajectory) -> Iterator[str]:
    """The one-word strings among the arguments of calls and the fields of results."""
    for message in episode.messages:
        texts = [json.dumps(call.arguments) for call in Reply.from_message(message).calls]
        for text in [*texts, message["content"]] if message["role"] == "tool" else texts:
            yield from re.findall(r'": "([^"\s]+)"', text)
