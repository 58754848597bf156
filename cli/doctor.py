import textwrap
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import msgspec
import typer

from tokengym.cli.policy_options import PolicyFlags, with_policy_flags
from tokengym.cli.terminal import printable
from tokengym.errors import EngineError, UsageError

if TYPE_CHECKING:
    from tokengym.sdk.doctor.template import Finding
    from tokengym.sdk.templates import Renderer

_INDENT = 29


@with_policy_flags
def doctor(flags: PolicyFlags) -> None:
    """Check that a tokenizer's chat template gives exact tokens and, with --url, that the server does too."""
    if flags.get("engine") in ("openai", "solver"):
        raise UsageError(f"--engine {flags['engine']} gives no token IDs, so there is nothing to check.")
    if not any(map(flags.get, ("url", "tokenizer", "model", "chat_template"))):
        raise UsageError("Say what to check: --tokenizer, --chat-template, or a server's --url.")
    from tokengym.environments.core import background

    findings: list[Finding] = []
    if flags.get("url") or flags.get("engine") in ("vllm", "sglang", "dynamo"):
        background.run(_check_server(flags, findings))
    else:
        _check_template(flags, flags.get("tokenizer") or flags.get("model"), findings)
    _conclude(findings)


def print_findings(found: "Iterable[Finding]") -> None:
    """Print each finding as it comes, and then the verdict."""
    findings: list[Finding] = []
    for finding in found:
        _report(finding, findings)
    _conclude(findings)


def _conclude(findings: "list[Finding]") -> None:
    if faults := sum(finding.status == "fault" for finding in findings):
        print(f"{faults} fault{'s' * (faults > 1)}.")
        raise typer.Exit(1)
    print("No faults.")


def _check_template(flags: PolicyFlags, source: Any, findings: "list[Finding]") -> "Renderer | None":
    from tokengym.sdk.doctor.features import examine_images
    from tokengym.sdk.doctor.template import Finding, examine_template, stand_in_tokenizer
    from tokengym.sdk.templates import Renderer
    from tokengym.sdk.templates.tokenizer.loading import load_light_tokenizer, load_placeholder_tokens, load_template
    from tokengym.sdk.templates.tokenizer.processor import ImageExpander

    template = load_template(flags.get("chat_template"))
    if source is None and template:
        guess = "None was given, so control tokens are guessed from the template. Pass --tokenizer to be sure."
        _report(Finding("warning", "tokenizer", guess), findings)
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
        _report(finding, findings)
    if chat_format is None:
        return None
    renderer = Renderer(chat_format, ImageExpander(name, _processor_options(flags)))
    for finding in examine_images(renderer) if chat_format.placeholder_ids else ():
        _report(finding, findings)
    return renderer


def _processor_options(flags: PolicyFlags) -> dict[str, Any]:
    try:
        return msgspec.json.decode(flags.get("processor_options", "{}"), type=dict)
    except msgspec.MsgspecError as error:
        raise UsageError(f"--processor-options takes a JSON object: {error}") from None


async def _check_server(flags: PolicyFlags, findings: "list[Finding]") -> None:
    from tokengym.sdk.doctor.features import examine_features
    from tokengym.sdk.doctor.server import examine_server
    from tokengym.sdk.doctor.template import Finding
    from tokengym.sdk.policies.token import TokenCompleter
    from tokengym.sdk.policy import completer_of

    completer = completer_of(flags.build())
    assert isinstance(completer, TokenCompleter)
    try:
        async with completer.sampler.engine.running() as info:
            _report(
                Finding("ok", "server", f"serves {info.model}, context {info.max_context or 'not stated'}"), findings
            )
            if renderer := _check_template(flags, completer.load_tokenizer(info), findings):
                async for finding in examine_server(completer.sampler, info, renderer.chat_format):
                    _report(finding, findings)
                async for finding in examine_features(completer.sampler, renderer):
                    _report(finding, findings)
    except EngineError as error:
        _report(Finding("fault", "server", str(error)), findings)


def _report(finding: "Finding", findings: "list[Finding]") -> None:
    findings.append(finding)
    text = textwrap.indent(printable(finding.text), " " * _INDENT).lstrip()
    print(f"{finding.status:<8} {finding.topic}".ljust(_INDENT) + text, flush=True)
