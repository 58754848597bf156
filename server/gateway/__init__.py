"""The gateway serves three chat APIs in front of a token engine, so that an unchanged agent yields exact records."""

from tokengym.server.gateway.app import Gateway
from tokengym.server.gateway.settings import GatewaySettings

__all__ = ["Gateway", "GatewaySettings"]
