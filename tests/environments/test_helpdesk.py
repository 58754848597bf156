import itertools
from typing import get_args

import pytest

from tokengym.environments import Reply
from tokengym.environments.helpdesk.shop import Reason
from tokengym.environments.registry import load
from tokengym.errors import UsageError

ORDER = {"email": "a@example.com", "item": "lamp", "quantity": 2, "price": 10.1, "shipping": 4, "address": "1 Oak St"}
DELIVERED = {"status": "delivered", "days_since_delivery": 30}
REFUND = {"action": "refund_order"}


def task(order, wish, request="Help with A1. I am a@example.com."):
    orders = [ORDER | {"order_id": "A1"} | order, ORDER | {"order_id": "A2", "status": "processing"}]
    return {"request": request, "email": "a@example.com", "orders": orders, "wishes": [{"order_id": "A1"} | wish]}


def generated(level, count, split="train"):
    return list(itertools.islice(load("helpdesk", {"level": level}).make_tasks(split, 0), count))


@pytest.mark.parametrize(
    ("order", "wish", "tool", "right", "wrong"),
    [
        (DELIVERED, REFUND, "refund_order", {"amount": 20.2}, {"amount": 24.2}),
        (DELIVERED, REFUND | {"damaged": True}, "refund_order", {"amount": 24.2}, {"amount": 20.2}),
        (
            {"status": "processing"},
            {"action": "change_address", "address": "2 Mill St."},
            "change_address",
            {"address": "2, mill st"},
            {"address": "3 Mill St."},
        ),
        *[
            (order, wish, "decline_request", {"reason": reason}, {"reason": "too_late" if late else "not_owner"})
            for order, wish, reason, late in [
                (DELIVERED | {"days_since_delivery": 31}, REFUND, "too_late", False),
                (DELIVERED | {"final_sale": True}, REFUND, "final_sale", True),
                (DELIVERED | {"email": "b@example.com"}, REFUND, "not_owner", True),
                ({"status": "shipped"}, REFUND, "not_delivered", True),
                ({"status": "shipped"}, {"action": "cancel_order"}, "already_shipped", True),
            ]
        ],
    ],
)
async def test_the_rules(start, order, wish, tool, right, wrong):
    for arguments, reward in ((right, 1), (wrong, 0)):
        game = await start("helpdesk", task(order, wish))
        assert "error" not in await game.call(tool, order_id="A1", **arguments)
        assert (await game.outcome()).reward == reward


async def test_only_the_final_state_counts(start):
    game = await start("helpdesk", task({"status": "processing"}, {"action": "cancel_order"}))
    await game.call("cancel_order", order_id="A1")
    await game.call("change_quantity", order_id="A2", quantity=5)
    assert (await game.outcome()).metrics == {"won": 0, "settled_share": 1, "wrong_changes": 1}
    await game.call("change_quantity", order_id="A2", quantity=2)
    assert "error" in await game.call("cancel_order", order_id="A3")
    assert (await game.outcome()).reward == 1


async def test_the_customer_gives_their_email_once(start):
    game = await start("helpdesk", task(DELIVERED, REFUND, request="Refund my lamp."))
    assert "a@example.com" in (await game.reply(Reply("Your email?"))).messages[0]["content"]
    assert (await game.reply(Reply("Thanks."))).done


@pytest.mark.parametrize("level", ["easy", "medium", "hard"])
async def test_the_solver_wins_and_lazy_or_frantic_players_do_not(start, level):
    declined, blind_wins = set(), dict.fromkeys(get_args(Reason), 0)
    for row in generated(level, 150):
        solver, idle, frantic = [await start("helpdesk", row) for _ in range(3)]
        assert (await solver.solve()).reward == 1
        declined |= {reason for _, reason in solver.session.env.state.declined}
        for reason in blind_wins:
            blind = await start("helpdesk", row)
            for wish, game in itertools.product(row["wishes"], (blind, frantic)):
                await game.call("decline_request", order_id=wish["order_id"], reason=reason)
            blind_wins[reason] += (await blind.outcome()).reward
        await frantic.call("cancel_order", order_id=row["wishes"][0]["order_id"])
        assert (await idle.outcome()).reward == (await frantic.outcome()).reward == 0
    assert declined == set(get_args(Reason)) and max(blind_wins.values()) < 0.2 * 150


def test_the_splits_share_no_order_or_customer():
    train, validation = (
        {
            value
            for row in generated("mixed", 300, split)
            for order in row["orders"]
            for value in (order["order_id"], order["email"])
        }
        for split in ("train", "validation")
    )
    assert not train & validation


def test_a_wish_must_be_playable():
    for wish in ({"action": "cancel_order", "order_id": "A9"}, {"action": "change_address"}):
        with pytest.raises(UsageError, match="wish"):
            load("helpdesk").check_task(task(DELIVERED, wish))
