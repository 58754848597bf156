"""A tokenizer that is read straight from its files is the one that the installed AutoTokenizer makes.

To check another transformers, widen CHECKED_VERSIONS and run this file with it.
"""

import json
import random
import shutil

import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers.models.auto.tokenization_auto import MODEL_IDS_TO_TOKENIZERS_BACKEND

from tests.support.programs import SMALL_MODEL
from tests.support.tokenizers import small_backend
from tokengym.sdk.templates.tokenizer import files as tokenizer_files
from tokengym.sdk.templates.tokenizer.files import MODEL_TYPES, read_tokenizer
from tokengym.sdk.templates.tokenizer.pretrained import PARTS, from_pretrained

PAIRS = [(kind, model_type) for kind, model_types in MODEL_TYPES.items() for model_type in model_types]
SAVED = small_backend(["<|endoftext|>", "<s>", "</s>"], ["<think>"]).to_str()


def state(part):
    return json.loads(part.__getstate__())


def usual_files(kind, model_type):
    saved = json.loads(SAVED) | {"normalizer": state(normalizers.NFC()) if kind == "Qwen2Tokenizer" else None}
    return {
        "tokenizer.json": saved,
        "tokenizer_config.json": {"tokenizer_class": kind, "eos_token": "</s>", "chat_template": "{{ messages }}"},
    } | ({"config.json": {"model_type": model_type}} if model_type else {})


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes((content if isinstance(content, str) else json.dumps(content)).encode())
    return str(folder)


def is_read(name):
    """Whether it is read straight from its files. If so, it must be what transformers makes."""
    if found := read_tokenizer(name):
        whole = from_pretrained(name)
        assert found[0].to_str() == whole.backend_tokenizer.to_str()
        assert found[1] == {part: getattr(whole, part, None) for part in PARTS}
    return bool(found)


def setting(**values):
    return lambda files: files["tokenizer_config.json"].update(values)


def saved(**values):
    return lambda files: files["tokenizer.json"].update(values)


def bpe(**values):
    return lambda files: files["tokenizer.json"]["model"].update(values)


def added(index, **values):
    return lambda files: files["tokenizer.json"]["added_tokens"][index].update(values)


def file(name, content):
    return lambda files: files.update({name: content})


def model(**values):
    return lambda files: files.setdefault("config.json", {}).update(values)


def list_added_tokens(files):
    tokens = [dict(token) for token in files["tokenizer.json"]["added_tokens"]]
    files["tokenizer_config.json"]["added_tokens_decoder"] = {token.pop("id"): token for token in tokens}


def with_backend(change):
    def apply(files):
        change(backend := Tokenizer.from_str(json.dumps(files["tokenizer.json"])))
        files["tokenizer.json"] = json.loads(backend.to_str())

    return apply


PREPEND = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
HARMLESS = [
    list_added_tokens,
    setting(bos_token="<s>", pad_token="</s>", unk_token=None, sep_token="<s>", cls_token="<s>", mask_token="<s>"),
    setting(bos_token=None, eos_token=None, pad_token=None),
    setting(add_bos_token=True, add_eos_token=True, bos_token="<s>"),
    setting(additional_special_tokens=["<s>"], extra_special_tokens={}),
    setting(extra_special_tokens=["<s>", "</s>"]),
    setting(add_prefix_space=False, split_special_tokens=False, clean_up_tokenization_spaces=True, errors="ignore"),
    setting(model_max_length=8, padding_side="left", vocab_size=7, model_input_names=["input_ids"]),
    setting(backend="tokenizers", is_local=False, local_files_only=False),
    setting(chat_template=None, response_template={"fields": {}}),
    file("chat_template.jinja", "{{ 'é' }}\r\n"),
    file("tokenizer.model", "not read"),
    model(tokenizer_class="LlamaTokenizer", transformers_version="4.40.0"),
    model(auto_map={"AutoConfig": "own.Config"}),
    saved(pre_tokenizer=state(pre_tokenizers.Sequence([pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel()]))),
    saved(pre_tokenizer=state(pre_tokenizers.Metaspace()), decoder=state(decoders.Metaspace())),
    saved(post_processor=state(processors.ByteLevel(trim_offsets=False))),
    saved(post_processor=state(processors.Sequence([processors.ByteLevel(), PREPEND]))),
    bpe(continuing_subword_prefix="", end_of_word_suffix=""),
    added(3, lstrip=True, normalized=True),
    with_backend(lambda backend: backend.add_tokens(["the", AddedToken("  ", normalized=False), "e\u0301"])),
]
UNUSUAL = [
    setting(add_prefix_space=True),
    setting(split_special_tokens=True),
    setting(eos_token="<new>"),
    setting(eos_token="<think>"),
    setting(eos_token=""),
    setting(eos_token={"__type": "AddedToken", "content": "</s>", "lstrip": True}),
    setting(image_token="<s>"),
    setting(extra_special_tokens={"image_token": "<s>"}),
    setting(extra_special_tokens=["<new>"]),
    setting(additional_special_tokens=["<think>"]),
    setting(added_tokens_decoder={}),
    setting(added_tokens_decoder={"900": {"content": "<new>", "special": True}}),
    setting(chat_template=[{"name": "default", "template": "{{ 1 }}"}]),
    setting(fix_mistral_regex=True),
    setting(tokenizer_class="LlamaTokenizer"),
    file("special_tokens_map.json", {"eos_token": "<s>"}),
    file("added_tokens.json", {"<new>": 900}),
    file("additional_chat_templates/tool_use.jinja", "{{ tools }}"),
    model(model_type="qwen2"),
    model(model_type="phi3"),
    model(model_name="qwen2"),
    saved(normalizer=state(normalizers.Lowercase())),
    saved(normalizer=None),
    saved(model=state(models.WordLevel({str(id_): id_ for id_ in range(9)}, "0"))),
    bpe(vocab={}, merges=[]),
    bpe(ignore_merges=True),
    bpe(byte_fallback=True),
    bpe(fuse_unk=True),
    bpe(unk_token="<s>"),
    bpe(dropout=0.5),
    bpe(end_of_word_suffix="</w>"),
    added(2, rstrip=True),
    added(2, normalized=True),
    added(0, special=False),
    added(3, id=900),
    with_backend(lambda backend: backend.enable_padding(pad_token="<s>", pad_id=1)),
    with_backend(lambda backend: backend.enable_truncation(8)),
]


def changed(folder, pair, changes):
    files = usual_files(*pair)
    for change in changes:
        change(files)
    return write(folder, files)


@pytest.mark.parametrize("pair", PAIRS, ids=str)
def test_each_listed_class_and_model_is_read(pair, tmp_path):
    assert is_read(changed(tmp_path / "bare", pair, []))
    assert is_read(changed(tmp_path / "mixed", pair, HARMLESS[::-1]))


@pytest.mark.parametrize("kind", MODEL_TYPES)
def test_each_known_setting_is_read(kind, tmp_path):
    for index, change in enumerate(HARMLESS):
        assert is_read(changed(tmp_path / str(index), (kind, None), [change])), index


@pytest.mark.parametrize("kind", MODEL_TYPES)
def test_an_unusual_one_is_read_alike_or_left_to_transformers(kind, tmp_path):
    rng = random.Random(0)
    mixes = [[change] for change in UNUSUAL] + [[list_added_tokens, change] for change in UNUSUAL]
    mixes += [[*rng.sample(HARMLESS, 4), rng.choice(UNUSUAL)] for _ in range(30)]
    read = [
        is_read(changed(tmp_path / str(index), (kind, rng.choice(MODEL_TYPES[kind])), mix))
        for index, mix in enumerate(mixes)
    ]
    assert set(read) == {True, False}


def test_a_hub_model_whose_class_splits_unlike_its_file_is_read_silently(capfd):
    assert "Digits" not in str(read_tokenizer(SMALL_MODEL)[0].pre_tokenizer)
    assert capfd.readouterr() == ("", "")
    assert is_read(SMALL_MODEL)


def test_a_name_does_not_change_the_class_unnoticed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = write(tmp_path / "source", usual_files("GPT2Tokenizer", "llama"))
    for pattern in MODEL_IDS_TO_TOKENIZERS_BACKEND:
        assert not is_read(shutil.copytree(source, pattern.replace("*", "x").title()))
    assert is_read(write(tmp_path / "qwen2-phi3", usual_files("GPT2Tokenizer", None)))


@pytest.mark.parametrize("versions", [((4, 0), (5, 0)), ((99, 0), (99, 9))])
def test_a_transformers_that_was_never_checked_does_its_own_reading(versions, tmp_path, monkeypatch):
    monkeypatch.setattr(tokenizer_files, "CHECKED_VERSIONS", versions)
    assert not is_read(changed(tmp_path, PAIRS[0], []))
