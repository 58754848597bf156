"""The helpdesk as an environment. It pays 1 where the orders and the declined requests end as the rules demand."""

import copy
import random
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from tokengym.environments.core.messages import Message, Reply, ToolCall
from tokengym.environments.core.tools import ToolEnvironment, ToolError, tool
from tokengym.environments.helpdesk.generator import make_task
from tokengym.environments.helpdesk.shop import RULES, HelpdeskTask, Order, Reason, comparable, right_call


class HelpdeskOptions(Struct):
    """The `env_options` of `helpdesk`."""

    level: Literal["easy", "medium", "hard", "mixed"] = "mixed"
    """How hard generated tasks are. `easy` has one request that gives the order's number. In `medium` the order must
    usually be found by its item. `hard` has two or three requests, and the model must ask for the email."""


class HelpdeskState(Struct):
    changed: dict[str, Order] = {}
    """The orders that a tool has written to. The rest are as the task gave them."""
    declined: list[tuple[str, str]] = []
    email_given: bool = False
    searched: bool = False
    looked_up: list[str] = []


class Helpdesk(ToolEnvironment):
    """Look up, change, cancel and refund orders under stated rules, and decline what they forbid."""

    task: HelpdeskTask
    options: HelpdeskOptions
    state: HelpdeskState
    blocking = False

    def __init__(self) -> None:
        self._original = {order.order_id: order for order in self.task.orders}

    @classmethod
    def tasks(cls, options: HelpdeskOptions, split: str, rng: random.Random) -> Iterator[HelpdeskTask]:
        while True:
            level = rng.choice(["easy", "medium", "hard"]) if options.level == "mixed" else options.level
            yield make_task(level, split, rng)

    @classmethod
    def check_task(cls, task: HelpdeskTask, options: HelpdeskOptions) -> None:
        known, wished = {order.order_id for order in task.orders}, {wish.order_id for wish in task.wishes}
        if len(known) < len(task.orders):
            raise ValueError("two orders have the same `order_id`.")
        if not wished or len(wished) < len(task.wishes) or wished - known:
            raise ValueError("`wishes` must name one or more of the `orders`, each once.")
        for wish in task.wishes:
            if (wish.action == "change_address" and not wish.address) or (
                wish.action == "change_quantity" and wish.quantity < 1
            ):
                raise ValueError(f"the wish for {wish.order_id} gives no new {wish.action.removeprefix('change_')}.")

    def prompt(self) -> list[Message]:
        return [{"role": "system", "content": RULES}, {"role": "user", "content": self.task.request}]

    def on_text(self, text: str) -> str | None:
        if self._email_known():
            return None
        self.state.email_given = True
        return f"My email is {self.task.email}."

    @tool
    def find_orders(self, email: str) -> list[dict[str, str]]:
        """List a customer's orders."""
        self.state.searched = True
        orders = (order for order in self.task.orders if order.email.casefold() == email.strip().casefold())
        return [{"order_id": order.order_id, "item": order.item} for order in orders]

    @tool
    def get_order(self, order_id: str) -> Order:
        """See all about one order."""
        order = self.current_order(order_id)
        if order_id not in self.state.looked_up:
            self.state.looked_up.append(order_id)
        return order

    @tool
    def change_address(self, order_id: str, address: str) -> Order:
        """Send an order to another address."""
        return self._write(order_id, "address", address)

    @tool
    def change_quantity(self, order_id: str, quantity: Annotated[int, Meta(ge=1)]) -> Order:
        """Set how many of the item an order holds."""
        return self._write(order_id, "quantity", quantity)

    @tool
    def cancel_order(self, order_id: str) -> Order:
        """Cancel an order. This cannot be undone."""
        return self._write(order_id, "status", "cancelled")

    @tool
    def refund_order(self, order_id: str, amount: Annotated[float, Meta(gt=0, le=1_000_000)]) -> Order:
        """Pay an amount back to the customer. This cannot be undone."""
        return self._write(order_id, "refunded", round(self.current_order(order_id).refunded + amount, 2))

    @tool
    def decline_request(self, order_id: str, reason: Reason) -> dict[str, str]:
        """Record that the request about an order breaks a rule. This cannot be undone."""
        entry = (self.current_order(order_id).order_id, reason)
        if entry not in self.state.declined:
            self.state.declined.append(entry)
        return {"declined": order_id, "reason": reason}

    def reward(self, transcript: list[Message]) -> float:
        return float(not self._unsettled())

    def metrics(self) -> dict[str, float]:
        unsettled, wished = self._unsettled(), {wish.order_id for wish in self.task.wishes}
        harmed = [key for key in unsettled if comparable(self.current_order(key)) != comparable(self._original[key])]
        return {
            "won": not unsettled,
            "settled_share": len(wished - unsettled) / len(wished),
            "wrong_changes": len(harmed),
        }

    def solve(self, rng: random.Random) -> Reply:
        """Read the requests from the task, and then make the same look-ups and calls that a model must."""
        if not self._email_known():
            return Reply("What is the email address of your account?")
        for call in self._right_calls():
            order_id = call.arguments["order_id"]
            if order_id in self.state.changed or order_id in dict(self.state.declined):
                continue
            if order_id not in self.task.request and not self.state.searched:
                call = ToolCall("find_orders", {"email": self.task.email})
            elif order_id not in self.state.looked_up:
                call = ToolCall("get_order", {"order_id": order_id})
            return Reply(calls=[call])
        return Reply("I have done all that our rules allow." if self.state.declined else "That is done.")

    def _email_known(self) -> bool:
        return self.state.email_given or self.task.email.casefold() in self.task.request.casefold()

    def current_order(self, order_id: str) -> Order:
        if order_id not in self._original:
            raise ToolError("There is no order with that ID.")
        return self.state.changed.get(order_id, self._original[order_id])

    def _write(self, order_id: str, field: str, value: Any) -> Order:
        order = self.state.changed[order_id] = copy.copy(self.current_order(order_id))
        setattr(order, field, value)
        return order

    def _right_calls(self) -> list[ToolCall]:
        return [right_call(wish, self._original[wish.order_id], self.task.email) for wish in self.task.wishes]

    def _unsettled(self) -> set[str]:
        """Return the orders that differ from how they would be after exactly the right calls."""
        ideal = Helpdesk.for_episode(self.task, self.options, HelpdeskState())
        for call in self._right_calls():
            getattr(ideal, call.name)(**call.arguments)
        wrong = {
            key for key in self._original if comparable(self.current_order(key)) != comparable(ideal.current_order(key))
        }
        return wrong | {key for key, _ in set(self.state.declined) ^ set(ideal.state.declined)}
