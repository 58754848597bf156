"""Declares the flags that choose a policy, which every command that takes one shares."""

from functools import partial
from typing import Any

import msgspec

from tokengym.cli.flags import flag, flags_of, split_pairs, with_flags
from tokengym.errors import UsageError, unknown_name
from tokengym.sdk.policy import Policy, TokenOptions

_SAMPLING = {"temperature", "top_p", "max_tokens"}
_TOKENS = {*TokenOptions.__struct_fields__} - _SAMPLING - {"stop", "timeout", "retries", "routed_experts"}
_REMOTE = {"url", "model", "api_key", "header", "timeout", "retries"}
_FLAGS_BY_ENGINE = {
    "local": _SAMPLING | _TOKENS | {"model", "device", "dtype", "logprob_mode"},
    "vllm": _SAMPLING | _TOKENS | _REMOTE | {"routed_experts"},
    "sglang": _SAMPLING | _TOKENS | _REMOTE | {"routed_experts"},
    "dynamo": _SAMPLING | _TOKENS | _REMOTE | {"discovery_url", "allow_missing_stop_token"},
    "openai": _SAMPLING | _REMOTE,
    "solver": set(),
}

_flag = partial(flag, rich_help_panel="Policy")
_FLAGS = [
    _flag("engine", str, f"One of {', '.join(_FLAGS_BY_ENGINE)}. With --url the default is vllm."),
    _flag("url", str, "The engine's address, such as http://127.0.0.1:8000."),
    _flag("model", str, "The model's name or folder. If a server has only one, that is the default."),
    *flags_of(TokenOptions, without=["stop"], rich_help_panel="Policy"),
    # These are arguments of the engines' own constructors, and so are in no struct.
    _flag("api_key", str, "The engine's API key. It is never recorded.", envvar="TOKENGYM_ENGINE_API_KEY"),
    _flag("header", list[str], "An HTTP header for the engine, as 'Name: value'. Repeatable, and never recorded."),
    _flag("discovery_url", str, "Dynamo's address at DYN_RL_PORT, to record weight versions."),
    _flag("allow_missing_stop_token", bool, "Trust a Dynamo `stop` that has no stop token."),
    _flag("device", str, "The local engine's device. Default: CUDA if there is one."),
    _flag("dtype", str, "The local engine's precision, such as float32."),
    _flag("logprob_mode", str, "The local engine's logprobs: processed (default) or raw."),
]


class PolicyFlags(dict[str, Any]):
    """The values of the policy flags that were given, by name."""

    def build(self) -> Policy:
        """Check the flags against the engine, and make the policy. Nothing is loaded or contacted yet."""
        given = dict(self)
        engine = given.pop("engine", None) or ("vllm" if self.get("url") else "local" if self.get("model") else None)
        if engine is None:
            raise UsageError("Say who plays: --url for a server, --model for a local model, or --engine solver.")
        if engine not in _FLAGS_BY_ENGINE:
            raise unknown_name("engine", engine, _FLAGS_BY_ENGINE)
        accepted = _FLAGS_BY_ENGINE[engine]
        if "api_key" not in accepted:
            given.pop("api_key", None)  # it may come from the environment, for other runs
        if engine == "solver":  # it samples nothing, so that one command can serve a model and its baseline
            given = {name: value for name, value in given.items() if name not in _SAMPLING | _TOKENS}
        if stray := sorted(given.keys() - accepted):
            raise UsageError(f"--{stray[0].replace('_', '-')} does not apply to --engine {engine}.")
        needed = "url" if "url" in accepted else "model" if "model" in accepted else None
        if needed and needed not in given:
            raise UsageError(f"--engine {engine} needs --{needed}.")
        if "header" in given:
            given["headers"] = split_pairs("--header", given.pop("header"), ":")
        if "processor_options" in given:
            given["processor_options"] = self.processor_options()
        policy: Policy = getattr(Policy, engine)(**given)
        return policy

    def processor_options(self) -> dict[str, Any]:
        try:
            return msgspec.json.decode(self.get("processor_options", "{}"), type=dict)
        except msgspec.MsgspecError as error:
            raise UsageError(f"--processor-options takes a JSON object: {error}") from None


with_policy_flags = with_flags("flags", _FLAGS, PolicyFlags)
