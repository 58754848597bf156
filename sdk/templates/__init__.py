"""From chat messages to exact token IDs, on any model's own chat template. Pure: no I/O."""

from tokengym.sdk.templates.chat_format import ChatFormat
from tokengym.sdk.templates.conventions import TemplateWarning
from tokengym.sdk.templates.renderer import Renderer, RenderState

__all__ = ["ChatFormat", "RenderState", "Renderer", "TemplateWarning"]
