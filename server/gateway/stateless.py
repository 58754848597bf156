"""Continues a conversation from the token fields on its replies, once they are proved to be that conversation's."""

import itertools
from array import array

from cachetools import LRUCache
from msgspec.structs import replace

from tokengym.sdk.chat_api.chat import ChatCompletions
from tokengym.sdk.chat_api.errors import ApiError, unsupported
from tokengym.sdk.chat_api.history import History, Mark, call_ids
from tokengym.sdk.chat_api.matching import Said
from tokengym.sdk.chat_api.session import ApiSession, Placed
from tokengym.sdk.episodes.tree import Tree
from tokengym.sdk.policies.token import TokenCompleter
from tokengym.sdk.templates import RenderState
from tokengym.server.gateway.proof import Proof
from tokengym.server.gateway.settings import GatewaySettings

_REMEMBERED_MARKS = 200_000


class HandedOut:
    """The latest token fields that were sent to agents, which need no proof, each with its routing key."""

    def __init__(self) -> None:
        self._known: LRUCache[int, tuple[list[Mark], str]] = LRUCache(_REMEMBERED_MARKS, lambda kept: len(kept[0]) + 2)

    def add(self, history: History, said: Said, key: str) -> None:
        if len(history.marks) < _REMEMBERED_MARKS // 10 and (tokens := said.turn.completion.tokens):
            marks = [*history.marks, said.marks[-1]]
            self._known[_name(history, tokens.ids(), call_ids(said.messages[-1]))] = marks, key

    def take(self, history: History, reply: int, token_ids: list[int]) -> str | None:
        """The routing key, if these are known to be the tokens of the messages up to the one at `reply`."""
        marks, key = self._known.get(_name(history, token_ids, call_ids(history.messages[reply])), ([], None))
        return key if len(marks) == reply + 1 and history.keeps(marks) else None


def _name(history: History, token_ids: list[int], calls: list[str]) -> int:
    # Call IDs keep apart the episodes of a group that have sampled the same, so that each keeps its own worker.
    return hash((history.tools_mark, array("I", token_ids).tobytes(), *calls))


class Stateless(ApiSession):
    """Lasts for one request."""

    def __init__(self, tree: Tree, settings: GatewaySettings, handed_out: HandedOut) -> None:
        super().__init__(tree)
        self._settings, self._handed_out = settings, handed_out

    def _admit(self, request: Placed) -> None:
        take_history(request, self.tree, self._settings, self._handed_out)

    def _add(self, said: Said, request: Placed) -> None:
        self._handed_out.add(_as_shown(request), said, self.tree.key)


def take_history(request: Placed, tree: Tree, settings: GatewaySettings, handed_out: HandedOut | None = None) -> None:
    """Goes on from the token fields where the tree holds no turn of the conversation, and refuses what it must."""
    assert isinstance(tree.completer, TokenCompleter)
    required = request.codec.request.required_prefix_token_ids if isinstance(request.codec, ChatCompletions) else []
    if request.prefix == "new":
        _resume(request, tree, tree.completer, required, handed_out)
    if request.edit and settings.on_edit == "error":
        message = (
            f"The history was edited {request.edit}. Send it back as it was, "
            "or start the gateway with --on-edit segment to let an edit begin a new segment."
        )
        raise ApiError(400, "history_edited", message, "messages")
    if required and tree.completer.render(request.query).prompt.ids()[: len(required)] != required:
        raise unsupported("required_prefix_token_ids", "the prompt for these messages does not begin with them")


def _resume(
    request: Placed, tree: Tree, completer: TokenCompleter, required: list[int], handed_out: HandedOut | None
) -> None:
    history, chat_format = _as_shown(request), completer.chat_format
    added = len(history.messages) - len(request.history.messages)

    def fields(index: int) -> tuple[list[int], list[int]]:
        return request.codec.token_ids(index - added)

    reply = next((index for index in reversed(history.replies) if fields(index)[1] or required), None)
    if reply is None:
        return
    token_ids, news = required or list(itertools.chain(*fields(reply))), history.messages[reply + 1 :]
    completer.check_fits(history.messages, tree.settings)
    if chat_format.history == "template" and news:  # the fields hold no earlier prompt, and none is reused
        return
    key = handed_out and handed_out.take(history, reply, token_ids)
    tree.key = key or tree.key
    # Strict mode compares the template's text with the turns as they were sampled, not as they were sent back.
    if chat_format.history == "template" or (key and chat_format.history != "strict"):
        state: RenderState | None = completer.renderer.resume(history.messages[: reply + 1], history.tools, token_ids)
    else:
        state = Proof(completer, history, fields, reply, token_ids, request.codec.ask).state()
    if state is None:
        request.prefix = "edited"
        request.edit = f"since the token fields of messages[{reply}] were made, or they are another conversation's"
        return
    request.query = replace(request.query, rendered=completer.renderer.extend(state, news))
    request.prefix = "new" if chat_format.history == "template" else "continued"


def _as_shown(request: Placed) -> History:
    """An opening's history, with any words that ask for a schema."""
    history = request.history
    return history if request.codec.ask.schema is None else History(request.query.messages, history.tools, history.tags)
