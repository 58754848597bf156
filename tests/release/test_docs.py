"""Runs the manual's Python examples, a page at a time, and checks its links and its command lines."""

import re
import shlex
import sys
import types

import pytest
import typer

from tests.support.processes import ROOT
from tests.support.scripted_engine import ScriptedEngine, VllmWire, serving, wordle_script
from tests.support.tokenizers import hazard_tokenizer
from tokengym.cli.main import app
from tokengym.sdk.parsers import FORMATS

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^(<!-- not run: [^\n]+ -->\n+)?```(\w*)\n(.*?)^```", re.M | re.S)


def blocks(page, *languages):
    return [(code, bool(excuse)) for excuse, language, code in BLOCK.findall(page.read_text()) if language in languages]


def name(page):
    return page.name


@pytest.fixture(scope="module")
def vllm(tmp_path_factory):
    hazard_tokenizer().save_pretrained(folder := tmp_path_factory.mktemp("model"))
    engine = ScriptedEngine(hazard_tokenizer(), [*wordle_script(reasoning="Hm.</think>"), "Hm.</think>Done."])
    with serving(VllmWire(engine, root=str(folder)).app) as url:
        yield url


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=name)
def test_python_examples_run(page, vllm, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.setitem(sys.modules, "example", module := types.ModuleType("example"))
    built_in = set(FORMATS)
    try:
        for code, excused in blocks(page, "python"):
            compiled = compile(code.replace("http://127.0.0.1:8000", vllm), page.name, "exec")
            if not excused:
                exec(compiled, vars(module))
    finally:
        for added in FORMATS.keys() - built_in:
            del FORMATS[added]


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
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings], target


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []
