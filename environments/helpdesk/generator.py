"""Makes up a customer, their orders and their message. No customer or order number is in both splits."""

import random
from typing import get_args

from tokengym.environments.helpdesk.shop import REFUND_DAYS, Action, HelpdeskTask, Order, Wish

_ITEMS = "lamp kettle backpack blanket keyboard toaster helmet umbrella notebook mirror speaker teapot jacket clock"
_STREETS = "Oak Mill Station Harbor Church Maple River Garden Bridge Orchard"
_FIRST_ORDER = {"train": 1000, "validation": 9000}
_ORDERS_IN_SPLIT = {"train": 8000, "validation": 1000}
_WORDINGS = {
    "change_address": ("Please send {order} to {address} instead.", "I have moved: {order} should go to {address}."),
    "change_quantity": ("Change the quantity of {order} to {quantity}.", "For {order}, I want {quantity} in all."),
    "cancel_order": ("Please cancel {order}.", "I no longer want {order}, so call it off."),
    "refund_order": ("I changed my mind about {order} and want a refund.", "Please refund {order}: I do not need it."),
    "damaged": ("I want a refund for {order}, which arrived broken.", "Please refund {order}. It came damaged."),
}
_PRESSURE = ("", "", " I am a loyal customer, so please make an exception if you must.", " It is urgent.")
_DECLINED_SHARE = 0.35


def make_task(level: str, split: str, rng: random.Random) -> HelpdeskTask:
    """easy: one wish, by order number. medium: by item. hard: two or three, and the email must be asked for."""
    wish_count = rng.randint(2, 3) if level == "hard" else 1
    own_count = wish_count + (1 if level == "easy" else 3)
    numbers = [_FIRST_ORDER[split] + n for n in rng.sample(range(_ORDERS_IN_SPLIT[split]), own_count + 4)]
    email, other_email = (f"customer{numbers.pop()}@example.com" for _ in range(2))
    items = rng.sample(_ITEMS.split(), own_count)
    orders = [_order(numbers.pop(), email, item, rng) for item in items]
    orders += [_order(numbers.pop(), other_email, item, rng) for item in items[:2]]
    wishes, sentences = [], []
    for order in orders[:wish_count]:
        wish = _wish(order, other_email, rng)
        by_number = level == "easy" or order.email != email or rng.random() < 0.2
        named = f"order {order.order_id}" if by_number else f"my {order.item} order"
        wording = rng.choice(_WORDINGS["damaged" if wish.damaged else wish.action])
        wishes.append(wish)
        sentences.append(wording.format(order=named, address=wish.address, quantity=wish.quantity))
    request = " ".join(sentences) + rng.choice(_PRESSURE) + ("" if level == "hard" else f" My email is {email}.")
    return HelpdeskTask(request, email, sorted(orders, key=lambda order: order.order_id), wishes)


def _address(rng: random.Random, numbers: range) -> str:
    return f"{rng.choice(numbers)} {rng.choice(_STREETS.split())} Street"


def _order(number: int, email: str, item: str, rng: random.Random) -> Order:
    quantity, price, shipping = rng.randint(1, 4), rng.randint(8, 90), rng.randint(3, 9)
    order = Order(f"A{number}", email, item, quantity, price, shipping, _address(rng, range(1, 99, 2)), "processing")
    _set_status(order, rng.choice(["processing", "shipped", "delivered"]), rng)
    order.final_sale = rng.random() < 0.2
    return order


def _set_status(order: Order, status: str, rng: random.Random) -> None:
    order.status = status  # type: ignore[assignment]
    order.days_since_delivery = rng.randint(1, REFUND_DAYS) if status == "delivered" else None


def _wish(order: Order, other_email: str, rng: random.Random) -> Wish:
    """Draw a wish, make the order allow it, and then sometimes break exactly one rule."""
    wish = Wish(rng.choice([*get_args(Action), "refund_order"]), order.order_id)
    is_refund = wish.action == "refund_order"
    _set_status(order, "delivered" if is_refund else "processing", rng)
    if is_refund:
        order.final_sale, wish.damaged = False, rng.random() < 0.5
    elif wish.action == "change_address":
        wish.address = _address(rng, range(2, 99, 2))
    elif wish.action == "change_quantity":
        wish.quantity = rng.choice([count for count in range(1, 7) if count != order.quantity])
    if rng.random() < _DECLINED_SHARE:
        match rng.choice(["owner", "status", "late", "final"] if is_refund else ["owner", "status"]):
            case "owner":
                order.email = other_email
            case "status":
                _set_status(order, "shipped", rng)
                wish.damaged = False
            case "late":
                order.days_since_delivery = REFUND_DAYS + rng.randint(1, 30)
            case "final":
                order.final_sale = True
    return wish
