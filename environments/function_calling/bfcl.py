"""Reads the single-turn layout of the Berkeley Function Calling Leaderboard."""

from pathlib import Path
from typing import Any

from tokengym.environments.core.messages import Message, ToolCall
from tokengym.environments.core.task_rows import FileRules
from tokengym.environments.function_calling.scoring import ONE_OF, OPTIONAL
from tokengym.environments.tasks import TaskRow, read_tasks

# Its schemas name Python's, Java's and JavaScript's types.
_JSON_TYPES = {
    **dict.fromkeys(("dict", "hashmap", "hashtable"), "object"),
    **dict.fromkeys(("tuple", "list", "arraylist", "queue", "stack", "set"), "array"),
    **dict.fromkeys(("float", "double"), "number"),
    **dict.fromkeys(("long", "short", "byte", "bigint"), "integer"),
    "char": "string",
}


class AnswersBeside(FileRules):
    """The leaderboard keeps a file's answers in `possible_answer/`, under the same name."""

    def completed(self, rows: list[TaskRow], path: Path | None) -> list[TaskRow]:
        if path is None or not (answers_path := path.expanduser().parent / "possible_answer" / path.name).is_file():
            return rows
        answers = {
            str(row.value.get("id")): row.value for row in read_tasks(answers_path) if isinstance(row.value, dict)
        }
        for row in rows:
            if isinstance(row.value, dict) and "ground_truth" in (answer := answers.get(str(row.value.get("id")), {})):
                row.value.setdefault("ground_truth", answer["ground_truth"])
        return rows


def only_turn(question: list[Any]) -> list[Message]:
    turns = question if all(isinstance(turn, list) for turn in question) else [question]
    if len(turns) != 1:
        raise ValueError(f"`question` has {len(turns)} turns, and only single-turn rows can be played.")
    messages: list[Message] = turns[0]
    return messages


def json_schema(schema: Any) -> Any:
    if not isinstance(schema, dict):
        return schema
    schema = dict(schema)
    if isinstance(kind := schema.get("type"), str):
        schema["type"] = _JSON_TYPES.get(kind.lower(), kind.lower())
        if schema["type"] in ("any", ""):
            del schema["type"]
    if isinstance(schema.get("properties"), dict):
        schema["properties"] = {name: json_schema(item) for name, item in schema["properties"].items()}
    if "items" in schema:
        schema["items"] = json_schema(schema["items"])
    return schema


def expected_calls(ground_truth: list[dict[str, dict[str, Any]]]) -> list[ToolCall]:
    """Return the expected calls. A null in place of a call or of a list of values is Arrow's padding."""
    return [
        ToolCall(name, _choices(arguments))
        for call in ground_truth
        for name, arguments in call.items()
        if arguments is not None
    ]


def _choices(value: Any) -> Any:
    """Each key of an object has a list of allowed values, in which "" allows leaving the key out."""
    if isinstance(value, list):
        return [_choices(item) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        key: {ONE_OF: sorted(_choices(allowed), key=lambda item: item == ""), OPTIONAL: "" in allowed}
        if isinstance(allowed, list) and allowed  # a few rows write a bare [] for the empty list
        else allowed
        for key, allowed in value.items()
        if allowed is not None
    }
