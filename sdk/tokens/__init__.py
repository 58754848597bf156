"""From chat messages to exact token IDs, on any model's own chat template. Pure: no I/O."""

from tokengym.sdk.tokens.chat_format import ChatFormat, TemplateWarning
from tokengym.sdk.tokens.tape import Tape

__all__ = ["ChatFormat", "Tape", "TemplateWarning"]
