"""Runs the manual's Python examples, a page at a time, and checks its links and its command lines."""

import re
import shlex
import sys
import types

import pytest
import typer

from scripts import reference
from tests.support.manual import BLOCK, GUIDE, PAGES, blocks, localized, quick_model, save_guide_files
from tests.support.processes import ROOT
from tests.support.scripted_engine import ScriptedEngine, VllmWire, serving, wordle_script
from tests.support.tokenizers import hazard_tokenizer
from tokengym.cli.main import app
from tokengym.sdk.parsers import FORMATS
from tokengym.training.grpo.config_file import load_config


def name(page):
    return str(page.relative_to(ROOT))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return quick_model(tmp_path_factory.mktemp("small"))


@pytest.fixture(scope="module")
def vllm(tmp_path_factory):
    hazard_tokenizer().save_pretrained(folder := tmp_path_factory.mktemp("model"))
    engine = ScriptedEngine(hazard_tokenizer(), [*wordle_script(reasoning="Hm.</think>"), "Hm.</think>Done."])
    with serving(VllmWire(engine, root=str(folder)).app) as url:
        yield url


@pytest.fixture
def run_page(vllm, model, tmp_path, monkeypatch):
    """Runs a page's Python in a reader's folder, and gives the names that it defined."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    save_guide_files(tmp_path, model)
    monkeypatch.setitem(sys.modules, "example", module := types.ModuleType("example"))
    built_in = set(FORMATS)

    def run(page):
        for code, excused in blocks(page, "python"):
            compiled = compile(localized(code, vllm, model), page.name, "exec")
            if not excused:
                exec(compiled, vars(module))
        return module

    yield run
    for added in FORMATS.keys() - built_in:
        del FORMATS[added]
    for saved in tmp_path.glob("*.py"):
        sys.modules.pop(saved.stem, None)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=name)
def test_python_examples_run(page, run_page):
    run_page(page)


def test_each_page_of_the_guide_has_code_that_runs():
    assert GUIDE and all(any(not excused for _, excused in blocks(page, "python")) for page in GUIDE)


def test_the_guides_config_is_accepted(tmp_path):
    save_guide_files(tmp_path, "model")
    assert load_config(tmp_path / "thermostat.yaml").agent == f"{tmp_path}/remind.py:agent"


def test_the_picture_shows_the_ids_and_the_mask_of_its_pages_episode(run_page):
    segment = run_page(ROOT / "docs" / "guide" / "tokens.md").segment
    picture = (ROOT / "docs" / "images" / "tokens.svg").read_text()
    ids, mask = (list(map(int, re.findall(f'class="{row}"[^>]*>(\\d+)<', picture))) for row in ("id", "mask"))
    assert len(ids) > 20 and (ids, mask) == (segment.token_ids[-len(ids) :], segment.loss_mask[-len(ids) :])


def test_command_lines_use_commands_and_flags_that_exist():
    commands = typer.main.get_command(app).commands
    lines = [
        line
        for page in PAGES
        for code, _ in blocks(page, "bash", "sh")
        for line in re.findall(r"^(?:\S*/)?tokengym (.*)", code.replace("\\\n", " "), re.M)
    ]
    assert len(lines) > 10
    for line in lines:
        command, *words = shlex.split(line, comments=True)
        flags = {flag for option in commands[command].params for flag in (*option.opts, *option.secondary_opts)}
        assert {word.partition("=")[0] for word in words if word.startswith("--")} <= flags, line


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\(((?!https?:)[^)\s]+)\)", BLOCK.sub("", page.read_text())):
        path, _, anchor = target.partition("#")
        linked = page.parent / path if path else page
        assert linked.exists(), target
        if anchor.startswith("tokengym."):
            assert f'<a id="{anchor}">' in linked.read_text(), target
        elif anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings], target


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [name(page) for page in PAGES[1:] if f"({name(page)})" not in readme] == []


def test_the_reference_is_current():
    saved = {page.name: page.read_text() for page in reference.FOLDER.iterdir()}
    assert saved == reference.pages(), "run `make reference`"


@pytest.mark.parametrize("page", sorted(reference.FOLDER.iterdir()), ids=name)
def test_everything_in_the_reference_has_a_description(page):
    sections = re.split(r"^###? ", BLOCK.sub("", page.read_text()), flags=re.M)[1:]
    undescribed = []
    for section in sections:
        heading, *lines = filter(str.strip, section.splitlines())
        if all(line.startswith(("- ", "<a id=", "It extends ")) for line in lines):
            undescribed.append(heading)
        undescribed += [f"{heading} {line}" for line in lines if re.fullmatch(r"- `[^`]*`", line)]
    assert sections and undescribed == []
