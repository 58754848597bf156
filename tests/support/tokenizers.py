"""Tokenizers that tests can build offline, and token splits that no tokenizer would choose."""

import base64
import functools
import importlib.util
import json
import os
import re
from pathlib import Path

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

from tests.support.programs import CACHE, llama_cpp_templates

HAZARD_TEMPLATE = Path(__file__).with_name("hazards.jinja").read_text()
NEMOTRON_MARKERS = ["<SPECIAL_10>", "<SPECIAL_11>", "<SPECIAL_12>"]

_CORPUS = """System User Assistant Tools: Call them in. You are playing Wordle: guess the secret word in six turns.
<think>\nThe answer has five letters, so I will try another word.\n</think>\n\n<think></think><TOOLCALL>[
<TOOLCALL>[{"name": "submit_guess", "arguments": {"guess": "crane"}}]</TOOLCALL>\n
<TOOL_RESPONSE>[{"valid": true, "feedback": "G_Y__", "won": false, "game_over": false, "turn": 1, "error": null,
"turns_remaining": 5}]</TOOL_RESPONSE>\n check_word_validity get_game_state moist build foggy whelp chump
{"type": "function", "function": {"description": "", "parameters": {"type": "object", "properties": {"type":
"string"}, "required": ["word"]}}} system user assistant tool tool_call tool_response hello there what is this and that
"""
# Like Tekken's, it lets punctuation take the newlines after it, so tags merge with their neighbours.
_SPLIT = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"


def package_folder(name):
    """Where a package's data lies, found without importing it."""
    return Path(importlib.util.find_spec(name).origin).parent


def wrap(backend, chat_template, **special_tokens):
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=chat_template, **special_tokens)


def _byte_level(model, split):
    backend = Tokenizer(model)
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(split), "isolated"), to_bytes])
    backend.decoder = decoders.ByteLevel()
    return backend


def small_backend(special=(), ordinary=()):
    """A byte-level BPE of a few hundred tokens, with these added tokens."""
    backend = _byte_level(models.BPE(), _SPLIT)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=800, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator([_CORPUS], trainer)
    backend.add_special_tokens(list(special))
    backend.add_tokens([AddedToken(token, normalized=False) for token in ordinary])
    return backend


@functools.cache
def hazard_tokenizer():
    """Nemotron's hazards and tool format in small. `<|extra|>` is an added token that is not special."""
    backend = small_backend(["<pad>", *NEMOTRON_MARKERS], ["<|extra|>"])
    return wrap(backend, HAZARD_TEMPLATE, eos_token="<SPECIAL_12>", pad_token="<pad>")


@functools.cache
def nemotron_template():
    """Return Nemotron Nano v2's template as the model ships it, by undoing the changes in llama.cpp's copy."""
    template = (llama_cpp_templates() / "NVIDIA-Nemotron-Nano-v2.jinja").read_text()
    changes = {
        # The copy has other newlines after the system text, after tools' results, and before calls.
        "'\n\n' -}}\n{%- set messages": "'\n' -}}\n{%- set messages",
        "]</TOOL_RESPONSE>' -}}": "]</TOOL_RESPONSE>\n' -}}",
        "!= '' -%}\n        {{- '\n'": "!= '' -%}\n        {{- '\n\n'",
        # It keeps the calls of a last turn, and it accepts a message with no content.
        "if 'tool_calls' in messages[-1]": "if false",
        " | default('', true)": "",
        " if content is not none else ''": "",
    }
    for changed, original in changes.items():
        assert changed in template, f"llama.cpp's template no longer holds {changed!r}."
        template = template.replace(changed, original)
    return template


@functools.cache
def nemotron_tokenizer():
    """Tekken with Nemotron Nano v2's template."""
    path = CACHE / "tekken-240718.json"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        _build_tekken().save(f"{path}.{os.getpid()}")
        os.replace(f"{path}.{os.getpid()}", path)
    return wrap(Tokenizer.from_file(str(path)), nemotron_template(), bos_token="<s>", eos_token="<SPECIAL_12>")


def _build_tekken():
    tekken = json.loads((package_folder("mistral_common") / "data" / "tekken_240718.json").read_text())
    named = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]"]
    named += ["[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]"]
    special = named + [f"<SPECIAL_{index}>" for index in range(len(named), 1000)]
    pieces = [_as_piece(base64.b64decode(entry["token_bytes"])) for entry in tekken["vocab"][:130_072]]
    vocab = {piece: index for index, piece in enumerate(special + pieces)}
    merges = [
        pair
        for piece in pieces
        for pair in sorted(
            ((piece[:cut], piece[cut:]) for cut in range(1, len(piece)) if {piece[:cut], piece[cut:]} <= vocab.keys()),
            key=lambda pair: (vocab[pair[0]], vocab[pair[1]]),
        )
    ]
    backend = _byte_level(models.BPE(vocab, merges, ignore_merges=True), tekken["config"]["pattern"])
    backend.add_special_tokens(special)
    return backend


_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_HIDDEN_BYTES = {byte: 256 + index for index, byte in enumerate(sorted(set(range(256)) - set(_VISIBLE)))}


def _as_piece(data):
    return data.decode("latin-1").translate(_HIDDEN_BYTES)


def odd_split(tokenizer, text, rng):
    """IDs that decode to `text` but are not its canonical encoding, if it has another. Control tokens stay whole."""
    backend = tokenizer.backend_tokenizer
    added = backend.get_added_tokens_decoder()
    ids = continuation_ids(tokenizer, text)

    def halves(id_):
        piece = backend.id_to_token(id_)
        if id_ in added or re.fullmatch("<0x..>", piece):
            return []
        pairs = ([backend.token_to_id(piece[:cut]), backend.token_to_id(piece[cut:])] for cut in range(1, len(piece)))
        return [pair for pair in pairs if None not in pair and added.keys().isdisjoint(pair)]

    options = [halves(id_) for id_ in ids]
    splittable = [index for index, pairs in enumerate(options) if pairs]
    chosen = set(rng.sample(splittable, (len(splittable) + 2) // 3))
    return [
        part for index, id_ in enumerate(ids) for part in (rng.choice(options[index]) if index in chosen else [id_])
    ]


def continuation_ids(tokenizer, text):
    """The canonical IDs of `text` in the middle of a prompt, where SentencePiece adds no space before it."""
    backend = tokenizer.backend_tokenizer
    ids = backend.encode(text, add_special_tokens=False).ids
    if not ids or not backend.id_to_token(ids[0]).startswith("▁"):
        return ids
    return backend.encode("\n" + text, add_special_tokens=False).ids[
        len(backend.encode("\n", add_special_tokens=False)) :
    ]
