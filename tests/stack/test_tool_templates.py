"""Every tool-aware template that llama.cpp and trl ship is played in its own syntax, or refused with a cause."""

import re
from collections import Counter, defaultdict

from tests.support.processes import ROOT
from tests.support.programs import llama_cpp_templates
from tests.support.tokenizers import package_folder
from tests.tokens.corpus import tokenizer_of
from tests.tokens.own_syntax import Model, check
from tokengym.errors import TemplateError

DOCS = ROOT / "docs" / "templates.md"
TABLE = re.compile(r"(?<=<!-- generated -->\n\n).*(?=\n\n<!-- end -->)", re.DOTALL)
IS_TOOL_AWARE = re.compile(r"""\btools\b|tool_calls|["']tool["']""")
ONLY_REFUSES_TOOLS = {"mistral_v2"}
PUBLISHER = re.compile(
    "^(CohereForAI-c4ai|ByteDance|HuggingFaceTB|NVIDIA|NousResearch|Qwen(?=-)|deepseek-ai|fireworks-ai|google|ibm-granite"
    "|inclusionai|llm-jp|meetkai|meta-llama|mistralai|moonshotai|openai|openbmb|poolside|tencent|thinkingmachines"
    "|unsloth(-mistral)?|upstage)-"
)


def outcome(path):
    """The cells that say how the template is played, or why it is not."""
    try:
        Model(path.stem, tokenizer_of(path.stem, path.read_text()))
    except TemplateError as error:
        return "refused", re.split(r"\. (?:Pass|Add|Name) ", str(error))[0]
    print(path.name)  # The last one printed is the one that failed.
    chat_format = check(path.stem, path.read_text(), calls=50, seeds=[1, 2]).format
    unproved = "" if chat_format.style.writes_calls else ", unproved"
    return f"`{chat_format.tool_format}`{unproved}", ", ".join(chat_format.reading.limits) or "-"


def test_nine_in_ten_are_played_and_the_manual_says_which():
    folders = {"llama.cpp": llama_cpp_templates(), "trl": package_folder("trl") / "chat_templates"}
    rows, counts = defaultdict(lambda: ([], [])), Counter()
    for column, (source, folder) in enumerate(folders.items()):
        for path in sorted(folder.glob("*.jinja")):
            if IS_TOOL_AWARE.search(path.read_text()) and path.stem not in ONLY_REFUSES_TOOLS:
                cells = outcome(path)
                rows[cells][column].append(PUBLISHER.sub("", path.stem))
                counts[source, cells[0] != "refused"] += 1
    lines = []
    for source in folders:
        played, total = counts[source, True], counts[source, True] + counts[source, False]
        assert played >= 0.9 * total
        lines.append(f"- {source}: {played} of {total} templates are played.")
    lines += ["", "| Format | In llama.cpp | In trl | Cannot hold, or why it is refused |", "|---|---|---|---|"]
    for (name, note), (theirs, trls) in sorted(rows.items()):
        lines.append(f"| {name} | {', '.join(theirs) or '-'} | {len(trls) or '-'} | {note} |")
    table = "\n".join(lines)
    assert TABLE.search(DOCS.read_text())[0] == table, f"{DOCS.name} should have:\n{table}"
