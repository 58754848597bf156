"""Runs vLLM Router or SMG before a set of workers."""

from tokengym.sdk.engines.routers.config import RouterConfig
from tokengym.sdk.engines.routers.launch import run_router

__all__ = ["RouterConfig", "run_router"]
