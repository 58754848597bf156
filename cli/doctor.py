"""`tokengym doctor`: checks a chat template and a server, and prints what it finds."""

import textwrap
from collections.abc import Iterable
from typing import Any

import typer

from tokengym.cli.policy_options import PolicyFlags, with_policy_flags
from tokengym.cli.terminal import printable
from tokengym.environments.core import background
from tokengym.errors import EngineError, UsageError
from tokengym.sdk.doctor.server import examine_features, examine_images, examine_server
from tokengym.sdk.doctor.template import Finding, examine_template, stand_in_tokenizer
from tokengym.sdk.policies.token import TokenCompleter
from tokengym.sdk.policy import completer_of
from tokengym.sdk.templates import Renderer
from tokengym.sdk.templates.tokenizer.loading import load_light_tokenizer, load_placeholder_tokens, load_template
from tokengym.sdk.templates.tokenizer.processor import ImageExpander

_INDENT = 32


class FindingPrinter:
    """Prints findings as they come, and counts the faults among them."""

    def __init__(self) -> None:
        self._faults = 0

    def show(self, finding: Finding) -> None:
        self._faults += finding.status == "fault"
        text = textwrap.indent(printable(finding.text), " " * _INDENT).lstrip()
        print(f"{finding.status:<8} {finding.topic}".ljust(_INDENT) + text, flush=True)

    def conclude(self) -> None:
        """Print the verdict, and exit with status 1 if there was a fault."""
        if self._faults:
            print(f"{self._faults} fault{'s' * (self._faults > 1)}.")
            raise typer.Exit(1)
        print("No faults.")


@with_policy_flags
def doctor(flags: PolicyFlags) -> None:
    """Check that a tokenizer's chat template gives exact tokens and, with --url, that the server does too."""
    if flags.get("engine") in ("openai", "solver"):
        raise UsageError(f"--engine {flags['engine']} gives no token IDs, so there is nothing to check.")
    if not any(map(flags.get, ("url", "tokenizer", "model", "chat_template"))):
        raise UsageError("Say what to check: --tokenizer, --chat-template, or a server's --url.")

    printer = FindingPrinter()
    if flags.get("url") or flags.get("engine") in ("vllm", "sglang", "dynamo"):
        background.run(_check_server(flags, printer))
    else:
        _check_template(flags, flags.get("tokenizer") or flags.get("model"), printer)
    printer.conclude()


def print_findings(found: Iterable[Finding]) -> None:
    """Print each finding as it comes, and then the verdict."""
    printer = FindingPrinter()
    for finding in found:
        printer.show(finding)
    printer.conclude()


def _check_template(flags: PolicyFlags, source: Any, printer: FindingPrinter) -> Renderer | None:
    template = load_template(flags.get("chat_template"))
    if source is None and template:
        guess = "None was given, so control tokens are guessed from the template. Pass --tokenizer to be sure."
        printer.show(Finding("warning", "tokenizer", guess))
    tokenizer = stand_in_tokenizer(template) if source is None and template else load_light_tokenizer(source)
    name = getattr(tokenizer, "name_or_path", "")
    found, chat_format = examine_template(
        tokenizer,
        placeholder_ids=load_placeholder_tokens(name) if name else (),
        chat_template=template,
        tool_format=flags.get("tool_format"),
        history=flags.get("history") or "append",
        thinking=flags.get("thinking"),
        thinking_budget=flags.get("thinking_budget"),
    )
    for finding in found:
        printer.show(finding)
    if chat_format is None:
        return None
    renderer = Renderer(chat_format, ImageExpander(name, flags.processor_options()))
    for finding in examine_images(renderer) if chat_format.placeholder_ids else ():
        printer.show(finding)
    return renderer


async def _check_server(flags: PolicyFlags, printer: FindingPrinter) -> None:
    completer = completer_of(flags.build())
    assert isinstance(completer, TokenCompleter)
    try:
        async with completer.sampler.engine.running() as info:
            printer.show(Finding("ok", "server", f"serves {info.model}, context {info.max_context or 'not stated'}"))
            if renderer := _check_template(flags, completer.load_tokenizer(info), printer):
                async for finding in examine_server(completer.sampler, info, renderer.chat_format):
                    printer.show(finding)
                async for finding in examine_features(completer.sampler, renderer):
                    printer.show(finding)
    except EngineError as error:
        printer.show(Finding("fault", "server", str(error)))
