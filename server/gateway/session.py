"""An episode whose agent is in another process. It counts its own memory, and notices turns that a restart has lost."""

import secrets
import time
from typing import TYPE_CHECKING

import msgspec

from tokengym.sdk.chat_api import matching
from tokengym.sdk.chat_api.history import call_ids
from tokengym.sdk.chat_api.matching import Said
from tokengym.sdk.chat_api.session import ApiSession, Placed
from tokengym.sdk.episodes.tree import Tree
from tokengym.server.gateway.stateless import take_history

if TYPE_CHECKING:
    from tokengym.server.gateway.sessions import Sessions

_SESSION_BYTES = 3072
_TURN_BYTES = 3072
_MESSAGE_BYTES = 768


class GatewaySession(ApiSession):
    def __init__(self, id_: str, sessions: "Sessions") -> None:
        # An agent's own IDs often share a prefix, which some routers hash badly, so the engine gets a random key.
        super().__init__(Tree(sessions.completer, sessions.run, secrets.token_hex(16)), id_)
        self._sessions = sessions
        self.used = time.monotonic()
        self.size = _SESSION_BYTES
        self.lost_turns = False

    def _admit(self, request: Placed) -> None:
        history = request.history
        is_new = self._sessions.admit(self, history)
        take_history(request, self.tree, self._sessions.settings)
        if is_new:
            self.lost_turns = self._sessions.keep(self, history) or any(
                request.codec.token_ids(index)[1]
                or any(matching.is_call_of(self.name, id_) for id_ in call_ids(history.messages[index]))
                for index in history.replies
            )

    def _add(self, said: Said, request: Placed) -> None:
        super()._add(said, request)
        self._sessions.completer.forget_ids(self.tree.key)  # the next request may be long in coming
        completion, earlier = said.turn.completion, said.parent and said.parent.turn.completion.tokens
        size = _TURN_BYTES + _MESSAGE_BYTES * len(said.marks) + 3 * len(msgspec.json.encode(said.messages))
        if tokens := completion.tokens:
            shared = earlier.length if earlier and tokens.extends(earlier) else 0
            size += 4 * (tokens.length - shared) + 8 * len(completion.logprobs)
        size += len(routing.data) if (routing := completion.routed_experts) else 0
        size += 0 if said.parent else 8 * len(msgspec.json.encode(said.ask.tools))
        self.size += size
        self._sessions.touch(self, size)
