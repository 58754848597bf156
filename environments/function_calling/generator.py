"""Makes up requests. Each holds a value that belongs to one split alone, so that the splits share none."""

import random
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from tokengym.environments.core.messages import Tool
from tokengym.environments.function_calling.task import FunctionTask

T = TypeVar("T")

_CITIES = (
    "Paris Tokyo Cairo Lima Oslo Delhi Sydney Madrid Berlin Nairobi Toronto Dublin Lisbon Seoul Vienna Athens Boston "
    "Denver Lagos Manila Prague Warsaw Zurich Havana Jakarta Geneva Chicago Houston Seattle Munich Naples Osaka Perth "
    "Quito Riga Sofia Tunis Venice Ankara Bogota Dakar Helsinki Kyoto London Milan Mumbai Ottawa Porto Austin Bangkok "
    "Beijing Brussels Budapest Dallas Dubai Glasgow Hanoi Istanbul Miami Montreal"
)
_GOODS = (
    "apples batteries candles envelopes forks gloves hangers jars kettles lemons mugs napkins onions pencils "
    "raincoats socks towels umbrellas vases whisks"
)
_CURRENCIES = {"USD": "US dollars", "EUR": "euros", "JPY": "yen", "GBP": "British pounds"}


class _Draw:
    """Draws values of one split: every fifth is for validation."""

    def __init__(self, rng: random.Random, split: str) -> None:
        self.rng = rng
        self._held_out = split == "validation"

    def values(self, pool: Sequence[T], count: int) -> list[T]:
        return self.rng.sample([item for index, item in enumerate(pool) if (index % 5 == 3) == self._held_out], count)

    def city(self) -> str:
        return self.values(_CITIES.split(), 1)[0]

    def number(self, most: int) -> int:
        return self.values(range(2, most + 1), 1)[0]

    def wording(self, *texts: str) -> str:
        return self.rng.choice(texts)


class _Skill(NamedTuple):
    tool: Tool
    ask: Callable[[_Draw], tuple[str, dict[str, Any]]]
    """A request that the tool answers, and the right arguments."""

    @property
    def name(self) -> str:
        return str(self.tool["function"]["name"])


def _tool(name: str, description: str, /, **parameters: dict[str, Any]) -> Tool:
    required = [key for key, schema in parameters.items() if "default" not in schema]
    schema = {"type": "object", "properties": parameters, "required": required}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": schema}}


def _weather(draw: _Draw) -> tuple[str, dict[str, Any]]:
    city = draw.city()
    text = draw.wording(
        "What is the weather in {}?", "Is it raining in {}?", "How warm is {} today?", "Do I need a coat in {}?"
    )
    return text.format(city), {"city": city}


def _timer(draw: _Draw) -> tuple[str, dict[str, Any]]:
    minutes = draw.number(90)
    text = draw.wording(
        "Set a timer for {} minutes.", "Wake me in {} minutes.", "Count down {} minutes.", "Ring in {} minutes, please."
    )
    return text.format(minutes), {"minutes": minutes}


def _currency(draw: _Draw) -> tuple[str, dict[str, Any]]:
    amount, (source, target) = draw.number(900), draw.rng.sample(list(_CURRENCIES), 2)
    text = draw.wording("Convert {0} {1} to {2}.", "How many {2} do I get for {0} {1}?")
    arguments = {"amount": amount, "source": source, "target": target}
    return text.format(amount, _CURRENCIES[source], _CURRENCIES[target]), arguments


def _flight(draw: _Draw) -> tuple[str, dict[str, Any]]:
    origin, destination = draw.values(_CITIES.split(), 2)
    text = draw.wording("Find a flight from {0} to {1}", "I need to fly to {1}, leaving from {0}")
    endings: dict[str, dict[str, Any]] = {
        ".": {},
        ", in business class.": {"cabin": "business"},
        ", with no stops.": {"direct": True},
    }
    ending, more = draw.rng.choice(list(endings.items()))
    return text.format(origin, destination) + ending, {"origin": origin, "destination": destination, **more}


def _hotel(draw: _Draw) -> tuple[str, dict[str, Any]]:
    city, nights, guests = draw.city(), draw.rng.randint(2, 9), draw.rng.randint(1, 4)
    text = draw.wording("Book a hotel in {0} for {1} nights", "Get me a room for {1} nights in {0}").format(
        city, nights
    )
    return text + (f", for {guests} people." if guests > 1 else "."), {"city": city, "nights": nights, "guests": guests}


def _shopping(draw: _Draw) -> tuple[str, dict[str, Any]]:
    goods = draw.values(_GOODS.split(), 2)
    text = draw.wording("Put {} and {} on my shopping list.", "Add {} and {} to the things to buy.")
    return text.format(*goods), {"items": {"$one_of": [goods, goods[::-1]]}}


_TEXT, _WHOLE, _CURRENCY = {"type": "string"}, {"type": "integer"}, {"type": "string", "enum": list(_CURRENCIES)}
_SKILLS = [
    _Skill(_tool("get_weather", "Get the weather.", city=_TEXT), _weather),
    _Skill(_tool("set_timer", "Set a timer.", minutes=_WHOLE), _timer),
    _Skill(
        _tool("convert_currency", "Convert money.", amount={"type": "number"}, source=_CURRENCY, target=_CURRENCY),
        _currency,
    ),
    _Skill(
        _tool(
            "search_flights",
            "Search for flights between two cities.",
            origin=_TEXT,
            destination=_TEXT,
            cabin={"type": "string", "enum": ["economy", "business"], "default": "economy"},
            direct={"type": "boolean", "default": False},
        ),
        _flight,
    ),
    _Skill(
        _tool("book_hotel", "Book a hotel room.", city=_TEXT, nights=_WHOLE, guests=_WHOLE | {"default": 1}), _hotel
    ),
    _Skill(
        _tool("add_to_shopping_list", "Add items to the shopping list.", items={"type": "array", "items": _TEXT}),
        _shopping,
    ),
]
EASY_TOOLS = [skill.tool for skill in _SKILLS[:2]]


def make_task(level: str, split: str, rng: random.Random) -> FunctionTask:
    """easy: two fixed tools and one call. medium: three tools, and one call or none. hard: five, and parallel calls."""
    draw = _Draw(rng, split)
    offered = _SKILLS[:2] if level == "easy" else rng.sample(_SKILLS, 3 if level == "medium" else 5)
    tools = [skill.tool for skill in offered]
    if level != "easy" and rng.random() < 0.15:
        request, _ = rng.choice([skill for skill in _SKILLS if skill not in offered]).ask(draw)
        return FunctionTask(request, tools, [])
    requests: list[str] = []
    calls: list[dict[str, Any]] = []
    for skill in rng.choices(offered, k=rng.randint(2, 3) if level == "hard" else 1):
        request, arguments = skill.ask(draw)
        if (call := {"name": skill.name, "arguments": arguments}) not in calls:
            requests.append(request)
            calls.append(call)
    return FunctionTask(" ".join(requests), tools, calls)
