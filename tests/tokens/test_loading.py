import json

import pytest

from tests.support.tokenizers import HAZARD_TEMPLATE, hazard_tokenizer
from tokengym.errors import UsageError
from tokengym.sdk.templates.tokenizer.loading import load_template, load_tokenizer


def test_a_tokenizer_is_a_folder_a_file_in_it_or_an_object(tmp_path):
    hazard_tokenizer().save_pretrained(tmp_path)
    for source in (tmp_path, str(tmp_path / "tokenizer.json"), hazard_tokenizer()):
        assert load_tokenizer(source).chat_template == HAZARD_TEMPLATE


def test_what_is_no_tokenizer_is_named(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "qwen2"}')
    for source, cause in [(tmp_path / "absent", "does not exist"), (tmp_path, "tokenizer.json"), (7, "not int")]:
        with pytest.raises(UsageError, match=cause):
            load_tokenizer(source)


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.jinja", HAZARD_TEMPLATE.encode()),
        ("a.jinja", HAZARD_TEMPLATE.replace("\n", "\r\n").encode("utf-16")),
        ("tokenizer_config.json", json.dumps({"chat_template": HAZARD_TEMPLATE}).encode("utf-8-sig")),
        ("a.json", json.dumps({"chat_template": [{"name": "default", "template": HAZARD_TEMPLATE}]}).encode()),
    ],
    ids=["plain", "from Windows", "in JSON", "named"],
)
def test_a_template_is_read_as_people_save_it(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    assert load_template(str(tmp_path / name)) == load_template(HAZARD_TEMPLATE) == HAZARD_TEMPLATE


@pytest.mark.parametrize(("name", "text"), [("empty.jinja", ""), ("a.json", "{}"), ("absent.jinja", None)])
def test_a_file_with_no_template_is_named(tmp_path, name, text):
    if text is not None:
        (tmp_path / name).write_text(text)
    with pytest.raises(UsageError, match=name):
        load_template(tmp_path / name)
