"""The HTTP client, its transports, and the clients of resource servers. Start reading at `client.py`."""

from tokengym.sdk.http.client import TransportError, closed_with_loop, request, shown
from tokengym.sdk.http.transport import ConnectError, Response

__all__ = ["ConnectError", "Response", "TransportError", "closed_with_loop", "request", "shown"]
