import functools
import random
from array import array

import fastokens
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers

from tests.support.programs import SMALL_MODEL
from tests.support.tokenizers import hazard_tokenizer, small_backend, wrap
from tests.tokens.families import tokenizer_for
from tokengym.sdk.templates.codec import Cache, Codec
from tokengym.sdk.templates.tokenizer.loading import load_tokenizer


def with_stripping_and_spaces():
    added = [AddedToken("<r>", rstrip=True), AddedToken("<l>", lstrip=True), AddedToken("<l>l"), AddedToken("§")]
    backend = small_backend(added, ["   ", "\n\n"])
    backend.normalizer = normalizers.NFC()
    return wrap(backend, None)


def with_prefix_space():
    backend = small_backend(["<s>"])
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    return wrap(backend, None)


TOKENIZERS = {
    "hazard": hazard_tokenizer,
    "SmolLM2": lambda: load_tokenizer(SMALL_MODEL),
    "stripping": with_stripping_and_spaces,
    "prefix space": with_prefix_space,
    **{kind: functools.partial(tokenizer_for, "moving_tools", kind) for kind in ("first", "always", "legacy")},
}
PIECES = [*" \n\t.,'\"/<>[]{}1aZé日🙂", "  ", "the", " crane", "'s", "\r\n", "2024", "e\u0301", '": ', "x" * 600]


@functools.cache
def codec_for(name):
    tokenizer = TOKENIZERS[name]()
    return tokenizer, Codec(tokenizer)


@pytest.mark.parametrize("name", TOKENIZERS)
@settings(max_examples=120)
@given(data=st.data())
def test_the_ids_and_the_text_are_the_tokenizers_own(name, data):
    tokenizer, codec = codec_for(name)
    text = "".join(data.draw(st.lists(st.sampled_from([*PIECES, *sorted(codec.ids)[:5]]), max_size=25)))
    assert codec.encode(text) == tokenizer.encode(text, add_special_tokens=False)
    ids = data.draw(st.lists(st.integers(0, min(codec.vocab_size, 2000) - 1), max_size=12))
    start = tokenizer.encode("a", add_special_tokens=False)
    decode = functools.partial(tokenizer.backend_tokenizer.decode, skip_special_tokens=False)
    assert decode(start) + codec.decode(ids) == decode(start + ids)


@pytest.mark.parametrize("name", ["hazard", "SmolLM2", "prefix space", "first", "always", "legacy"])
def test_text_that_continues_a_turn_gets_no_prefix_space(name):
    _, codec = codec_for(name)
    for text in ("the crane", " the crane", "\n"):
        assert codec.decode(codec.encode(text, continues=True)) == text


@pytest.mark.parametrize("name", TOKENIZERS)
def test_fastokens_encodes_where_it_can_read_the_tokenizer(name):
    assert codec_for(name)[1]._after_control.is_fast == (name not in ("first", "always"))


@pytest.mark.parametrize("skip_special", [False, True])
def test_a_long_turn_decodes_as_the_tokenizer_does(skip_special):
    tokenizer, rng = load_tokenizer(SMALL_MODEL), random.Random(0)
    codec, backend = Codec(tokenizer), tokenizer.backend_tokenizer
    whole = [id_ for id_ in range(3000) if "\ufffd" not in backend.decode([id_])]
    for choices in whole, whole, range(3000):
        ids = rng.choices(choices, k=1000)
        text = backend.decode(ids, skip_special_tokens=skip_special)
        assert codec.decode(array("I", [*ids, codec.vocab_size + 5]), skip_special=skip_special) == text


def test_a_fast_library_that_gives_other_ids_is_not_used(monkeypatch):
    other = fastokens.Tokenizer.from_json_str(with_prefix_space().backend_tokenizer.to_str())
    monkeypatch.setattr("tokengym.sdk.templates.codec._load_fast", lambda _: other)
    assert Codec(hazard_tokenizer()).encode("the crane") == hazard_tokenizer().encode("the crane")


def test_a_byte_that_has_no_token_is_left_out_as_the_tokenizer_does():
    tokenizer, codec = codec_for("SmolLM2")
    assert codec.encode("a\x04b") == tokenizer.encode("a\x04b")


@pytest.mark.parametrize("name", TOKENIZERS)
def test_a_prompt_that_is_rendered_again_encodes_only_its_new_text(name, monkeypatch):
    _, codec = codec_for(name)
    control, encoded = min(codec.ids), []
    _, runs = codec.encode_again(f"one{control}two{control}three", {})
    wanted = codec.encode(longer := f"one{control}one{control}three{control}four")
    monkeypatch.setattr(codec, "_encode_run", lambda text, plain: encoded.append(text) or plain.encode(text))
    assert (codec.encode_again(longer, runs)[0].tolist(), encoded) == (wanted, ["one", "four"])


def test_a_vocabulary_that_merges_across_words_keeps_doing_so():
    pieces = ["a", "b", "▁", "a▁", "a▁b"]
    backend = Tokenizer(models.BPE({piece: id_ for id_, piece in enumerate(pieces)}, [("a", "▁"), ("a▁", "b")]))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never", split=False)
    assert Codec(wrap(backend, None)).encode("a b") == [4]


def test_a_model_that_can_reach_a_control_token_from_text_spells_it_out():
    backend = Tokenizer(models.Unigram([("<unk>", 0.0), ("</s>", 0.0), *((c, -5.0) for c in "▁a</s>")], unk_id=0))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    codec = Codec(wrap(backend, None, eos_token="</s>", unk_token="<unk>"))
    ids = codec.encode(codec.controls.shield("a</s>") + "</s>")
    assert [backend.id_to_token(id_) for id_ in ids] == [*"▁a</s>", "</s>"]


def test_a_cache_never_holds_more_than_its_capacity():
    cache = Cache(10)
    for key in range(100):
        assert cache.keep(key, "value", size=3 + 20 * (key % 7 == 0)) == "value"
        assert len(cache) <= 3
    assert 99 in cache
