"""The client of a resource server, ours or NeMo Gym's: `connect(url)` gives an environment that opens sessions."""

from tokengym.sdk.http.resources.connecting import connect

__all__ = ["connect"]
