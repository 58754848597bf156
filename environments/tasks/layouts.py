"""Finds a task's prompt and answer where data sets usually keep them, including TRL's, verl's and NeMo Gym's."""

from typing import Any

import msgspec

from tokengym.environments.core.images import is_image_text
from tokengym.environments.core.messages import Message, Task
from tokengym.environments.core.responses_api import chat_messages
from tokengym.environments.core.task_images import image_columns, images_anywhere, names_image_file
from tokengym.environments.core.task_rows import fold

PROMPT_COLUMNS = ("prompt", "messages", "question", "problem")
ANSWER_COLUMNS = ("final_answer", "answer", "ground_truth", "expected_answer", "correct_answer", "solution")
CHOICE_COLUMNS = ("choices", "options", "answer_choices")
# These names mean the answer only beside choices. Elsewhere they often say whether a sampled solution was right.
_RIGHT_CHOICE_COLUMNS = ("correct", "correct_option", "answer_key", "answer_index", "label", "gold")
_MEDIA_COLUMNS = ("video", "videos", "audio")
_IMAGE_FILE_COLUMNS = ("image_path", "image_paths", "image_file", "image_url", "img", "file_name")


def prompt_in(task: Task) -> str | list[Message]:
    """Return a row's prompt, still without the images of its columns.

    Raises:
        ValueError: It has no prompt, or it has a picture, a video or audio that the model would not be shown.
    """
    if media := next((name for name in _MEDIA_COLUMNS if task.get(name)), None):
        raise ValueError(f"it has `{media}`, and only text and images can be played.")
    _check_images_are_shown(task)
    params = task.get("responses_create_params")
    prompt = params.get("input") if isinstance(params, dict) else None
    if (prompt := prompt or column_in(task, PROMPT_COLUMNS)) is None:
        found = ", ".join(map(repr, list(task)[:8])) or "none"
        raise ValueError(f"it needs one of the columns {', '.join(PROMPT_COLUMNS)}, and has {found}.")
    if isinstance(prompt, str) and prompt.startswith("[{") and '"role"' in prompt:  # messages in a table's cell
        prompt = msgspec.json.decode(prompt)
    if not isinstance(prompt, list):
        if isinstance(prompt, dict):
            raise ValueError("its prompt must be text or a list of messages, not an object.")
        return str(prompt)
    try:
        return chat_messages(prompt)
    except (AttributeError, KeyError, TypeError) as error:
        raise ValueError(f"its prompt is not a list of chat messages: {type(error).__name__}: {error}") from None


def _check_images_are_shown(task: Task) -> None:
    for name in (columns := image_columns(task)):
        if not all(map(is_image_text, task[name] if isinstance(task[name], list) else [task[name]])):
            raise ValueError(
                f"its `{name}` is no picture: it ends in {repr(task[name])[-60:]}. Give the picture itself, or its "
                "path in a task file. No address is fetched, and a server opens no path."
            )
    files = [name for name in _IMAGE_FILE_COLUMNS if names_image_file(task.get(name))]
    if not columns and (hidden := [name for name in (*images_anywhere(task), *files) if name not in ANSWER_COLUMNS]):
        raise ValueError(
            f"the model would not see the picture in `{hidden[0]}`. Call that column `image`, or, if the model "
            'is not to see it, give make_environment a `prompt` such as "{question}".'
        )


def answer_in(task: Task) -> Any:
    """Return the row's answer, or None where it has none. A worked `solution` is the last resort."""
    verl = task.get("reward_model")
    if isinstance(verl, dict) and verl.get("ground_truth") is not None:
        return verl["ground_truth"]
    if column_in(task, CHOICE_COLUMNS) is None:
        return column_in(task, ANSWER_COLUMNS)
    return column_in(task, (*ANSWER_COLUMNS[:-1], *_RIGHT_CHOICE_COLUMNS, "solution"))


def column_in(task: Task, names: tuple[str, ...]) -> Any:
    """Return the value of the first of these columns that is filled, in any letter case, or None."""
    filled = {fold(name): value for name, value in task.items() if value not in (None, "", [])}
    return next((filled[fold(name)] for name in names if fold(name) in filled), None)
