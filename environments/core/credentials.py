"""Finds the credentials among a user's options, so that they stay out of records, logs and errors.

A credential is known by its option's name, such as `judge_api_key`, or by its form, such as the password in a URL.
"""

import contextlib
import re
import traceback
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from tokengym.errors import TokengymError

HIDDEN = "***"

_SURE_NAME = re.compile(
    r"^token$|(password|passwd|passphrase)s?(_|$)(?!length|policy|file|field|hint)"
    r"|(^|_)(api|access|auth|secret|private|bearer|client)_?(key|token|secret)s?(_|$)(?!variable|env|file|name)"
    r"|(^|_)(pwd|credentials?|authorization|auth|cookies?|headers|(db|database|smtp|redis|user|admin)_pass)$"
)
_DOUBTFUL_NAME = re.compile(r"(^|_)(key|token|secret|pass|sig|signature)s?$")
_ORDINARY_VALUE = re.compile(r"(?:[^\W\d]|\.){0,24}\d{0,2}|\d{1,8}|\W+|[<\[].*|.*\s.*", re.DOTALL)
"""A word, a short number, a special token or a phrase, as in `secret="crane"` or `eos_token="<|end|>"`."""
_KNOWN_FORMS = (
    re.compile(r"://[^/\s:@]*:(?!\d+/)(\S+)@"),  # the password in a URL, which a port and a path are not
    re.compile(r"^[\w.-]+:(\S+)@(?:tcp|unix)\("),  # the password in a Go database address
    re.compile(r"://([^/\s:@]{16,})@"),  # a token in a user's place
    re.compile(r"\bBearer +([\w.~+/=-]*\d[\w.~+/=-]*)"),
    re.compile(r"\b((?:sk-|hf_|gh[pous]_|github_pat_|glpat-|xox[abp]-|nvapi-|AKIA|AIza|eyJ)[\w.-]{16,})"),
)
_SETTING = re.compile(r"""(?<![\w-])(?=--([\w-]{1,64})[ =]['"]?([^\s'"]+)|([\w-]{1,64})(?:=['"]?|": *")([^\s'"&;]+))""")
"""A flag, a query's parameter, a part of a connection string or a field of JSON. Matches may overlap."""
_SHORTEST_SOUGHT = 4
"""A shorter credential is hidden in its option, but not looked for in other text, where it would match by chance."""


class Credentials:
    """The credentials in some options. `options` holds a copy of those in which each credential is `***`."""

    def __init__(self, options: Mapping[str, Any] | None = None) -> None:
        self._found: set[str] = set()
        self.options: dict[str, Any] = self._hide_value("", options or {})

    def hide(self, text: str) -> str:
        """Return `text` with `***` in place of each of these credentials."""
        for credential in sorted(self._found, key=len, reverse=True):
            if len(credential) >= _SHORTEST_SOUGHT:
                text = text.replace(credential, HIDDEN)
        return text

    def clean_error(self, error: BaseException) -> BaseException:
        """Return `error`, or a copy without credentials if its message, its causes or its traceback show one."""
        trace = "".join(traceback.format_exception(error)) if self._found else ""
        if self.hide(trace) == trace:
            return error
        clean = (type(error) if isinstance(error, TokengymError) else TokengymError)(self.hide(str(error)))
        clean.add_note(self.hide(trace))
        return clean

    @contextlib.contextmanager
    def hidden_in_errors(self) -> Iterator[None]:
        """Clean any error that leaves the block."""
        try:
            yield
        except Exception as error:
            if (clean := self.clean_error(error)) is error:
                raise
            raise clean from None

    def _hide_value(self, name: str, value: Any) -> Any:
        if _is_credential(name, value):
            self._remember(value)
            return HIDDEN
        if isinstance(value, Mapping):
            return {key: self._hide_value(str(key), item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            # In a command's arguments, a flag names the value after it.
            flags = [item if isinstance(item, str) and item.startswith("--") else "" for item in value]
            return list(map(self._hide_value, ["", *flags], value))
        if isinstance(value, str):
            return self._hide_in_text(value)
        if not isinstance(value, int | float | None) and (shown := self._hide_in_text(str(value))) != str(value):
            return shown  # an object such as a URL, which a file would hold as this text
        return value

    def _hide_in_text(self, text: str) -> str:
        places = [match.span(1) for form in _KNOWN_FORMS for match in form.finditer(text)]
        for match in _SETTING.finditer(text):
            name, value = (1, 2) if match[1] else (3, 4)
            if _is_credential(match[name], match[value]):
                places.append(match.span(value))
        parts: list[str] = []
        end = 0
        for start, stop in sorted(places):
            self._remember(text[start:stop])
            if start >= end:
                parts += text[end:start], HIDDEN
            end = max(end, stop)
        return "".join(parts) + text[end:]

    def _remember(self, value: Any) -> None:
        if isinstance(value, Mapping | list | tuple):
            for item in value.values() if isinstance(value, Mapping) else value:
                self._remember(item)
        elif value != HIDDEN:
            text = str(value).removeprefix("Bearer ")
            self._found |= {text, unquote(text), repr(text)[1:-1]}


def _is_credential(name: str, value: Any) -> bool:
    if value is None or isinstance(value, bool) or (isinstance(value, str | Mapping | list) and not value):
        return False
    name = re.sub(r"(?<=[a-z])(?=[A-Z])|[\W\d]+", "_", name.rpartition(".")[2]).lower().strip("_")
    if _SURE_NAME.search(name):
        return True
    texts = [each for each in (value if isinstance(value, list | tuple) else [value]) if isinstance(each, str)]
    return bool(_DOUBTFUL_NAME.search(name)) and not all(map(_ORDINARY_VALUE.fullmatch, texts))
