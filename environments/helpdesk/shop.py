"""The shop's orders and rules. The model is told the rules and scored by them; the tools do not enforce them."""

import re
from typing import Literal, TypeAlias

import msgspec
from msgspec import Struct

from tokengym.environments.core.messages import ToolCall

REFUND_DAYS = 30
RULES = f"""You are a shop's support agent. Look an order up before you act on it. The tools do not enforce the rules, \
so you must. For a request that breaks a rule, change nothing and call decline_request with the first reason \
that applies.
1. Act only on orders under the customer's own email (not_owner). Ask for the email if you lack it.
2. An order can be changed or cancelled only while its status is processing (already_shipped).
3. A refund needs a delivered order (not_delivered), at most {REFUND_DAYS} days after delivery (too_late), that is not \
a final sale (final_sale).
4. Refund the price times the quantity. Add the shipping only if the goods arrived damaged.
When every request is done or declined, reply to the customer without a call."""

Reason: TypeAlias = Literal["not_owner", "already_shipped", "not_delivered", "too_late", "final_sale"]
Action: TypeAlias = Literal["change_address", "change_quantity", "cancel_order", "refund_order"]


class Order(Struct):
    order_id: str
    email: str
    item: str
    quantity: int
    price: float
    shipping: float
    address: str
    status: Literal["processing", "shipped", "delivered", "cancelled"]
    days_since_delivery: int | None = None
    final_sale: bool = False
    refunded: float = 0.0


class Wish(Struct, omit_defaults=True):
    """One thing that the customer's message asks for."""

    action: Action
    order_id: str
    address: str = ""
    quantity: int = 0
    damaged: bool = False


class HelpdeskTask(Struct):
    request: str
    """The customer's message."""
    email: str
    """The customer's. Where the message lacks it, they give it when asked."""
    orders: list[Order]
    wishes: list[Wish]
    """What the message asks for, which the model never sees."""


def objection(wish: Wish, order: Order, email: str) -> Reason | None:
    if order.email.casefold() != email.casefold():
        return "not_owner"
    if wish.action != "refund_order":
        return None if order.status == "processing" else "already_shipped"
    if order.status != "delivered":
        return "not_delivered"
    if (order.days_since_delivery or 0) > REFUND_DAYS:
        return "too_late"
    return "final_sale" if order.final_sale else None


def right_call(wish: Wish, order: Order, email: str) -> ToolCall:
    """The one call that settles a wish under the rules."""
    if reason := objection(wish, order, email):
        return ToolCall("decline_request", {"order_id": order.order_id, "reason": reason})
    details: dict[str, dict[str, object]] = {
        "change_address": {"address": wish.address},
        "change_quantity": {"quantity": wish.quantity},
        "cancel_order": {},
        "refund_order": {"amount": round(order.price * order.quantity + order.shipping * wish.damaged, 2)},
    }
    return ToolCall(wish.action, {"order_id": order.order_id, **details[wish.action]})


def comparable(order: Order) -> Order:
    """An address is the same whatever its letter case and punctuation."""
    return msgspec.structs.replace(order, address=re.sub(r"\W+", "", order.address.casefold()))
