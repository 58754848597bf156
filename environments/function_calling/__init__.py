"""One request, one reply, scored by the calls that it makes."""

from tokengym.environments.function_calling.environment import FunctionCalling

__all__ = ["FunctionCalling"]
