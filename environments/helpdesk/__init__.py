"""A shop's support desk: several steps over a small order database, scored by the state that they leave."""

from tokengym.environments.helpdesk.environment import Helpdesk

__all__ = ["Helpdesk"]
