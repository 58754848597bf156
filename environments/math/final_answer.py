"""Finds the final answer in a reply or in a worked solution.

Exactly one answer is taken from a text, and it never depends on which one would be right. A model therefore gains
nothing by offering several.
"""

import re
from typing import NamedTuple

from tokengym.environments.math.notation import closing_brace, is_prose, parts_of, prose_words, tidy

LONGEST_ANSWER = 2_000
"""The most characters of an answer. A longer one is no answer, which bounds the time spent on it in this process."""

_SEARCHED = 100_000  # characters from the end of a text
_BOX = re.compile(r"\\(?:boxed|fbox|framebox)(?![a-zA-Z])\s*")
_UNBRACED = re.compile(r"[^\s${}\\]*[^\s${}\\.,]")
_STATEMENT = re.compile(
    r"<answer>(?P<tagged>(?:(?!</?answer>).)*)</answer>"
    r"|(?:^[ \t]*####(?=[ \t]*[-+$\\(\d.])|\b(?:answer|correct (?:option|choice))[ *_]{0,3}(?:is\b|[:=]|(?=\n)))"
    r"(?! (?:indeed )?(?:correct|right|consistent|reasonable)\b)"
    r"[\s:*_]*(?P<stated>\\\[.{0,2000}?\\\]|\$\$.{0,2000}?\$\$|[^\n]*?(?=\banswer[ *_]{0,3}(?:is\b|:)|$))",
    re.IGNORECASE | re.MULTILINE | re.DOTALL,
)
_ASKS_FOR_BOX = re.compile(r"\bboxed\b")
_ASKS_FOR_STATEMENT = re.compile(r"<answer>|####|[\"'`\u201c]answer:|(?:form|format|line)\b.{0,40}answer:", re.I)
_SENTENCE_END = re.compile(r"(?<!\b[A-Z])[.!?](?:\s+(?=[A-Z])|\s*\n)|\n\s*\n")
_LINKING_WORDS = {"and", "or", "maybe", "perhaps", "possibly", "either", "else", "also", "alternatively"}
_VALUE = re.compile(
    r"\\\[.+?\\\]|\\\(.+?\\\)|\$\$.+?\$\$|\$(?=\S)[^$]*[^$\s]\$(?!\d)"
    r"|(?<![\w.])-?\$?\.?\d+(?:[.,/]\d+)*(?:[eE][-+]?\d+)?%?",
    re.DOTALL,
)
_DISPLAYED = re.compile(r"\\\[.+?\\\]|\$\$.+?\$\$", re.DOTALL)
_DENIAL = re.compile(r"\b(?:not|no|never|cannot|wrong|incorrect|fail\w*|give up)\b|n['\u2019]t\b", re.IGNORECASE)


class _Found(NamedTuple):
    start: int
    end: int
    answer: str


def answer_of_reply(reply: str, prompt: str, parts: int = 1) -> str | None:
    """Return the answer that a reply gives to `prompt`, or None. The right answer has `parts` parts.

    It is the last box, or else the last statement such as "Answer: 7". A value that is merely mentioned in the last
    sentence counts only if the prompt asks for no particular form.
    """
    text = reply[-_SEARCHED:]
    boxes, statements = _boxes(text), _statements(text)
    asks_for_box, asks_for_statement = _ASKS_FOR_BOX.search(prompt), _ASKS_FOR_STATEMENT.search(prompt)
    if boxes and statements and asks_for_statement and not asks_for_box and statements[-1].start >= boxes[-1].end:
        boxes = []
    if found := boxes or statements:
        answer = _last_answer(text, found, parts)
    elif len(text) <= LONGEST_ANSWER and "\n" not in text.strip() and not is_prose(text):
        answer = text
    elif asks_for_box or asks_for_statement:
        return None
    else:
        # A displayed formula may span lines, but any other line break ends a sentence.
        ending = _DISPLAYED.sub(lambda formula: " ".join(formula[0].split()), text.strip()[-LONGEST_ANSWER:])
        answer = _value_in(_SENTENCE_END.split(ending.rpartition("\n")[2])[-1])
    return answer.strip() if answer.strip() and len(answer) <= LONGEST_ANSWER else None


def answer_of_solution(solution: str) -> str | None:
    """Return the answer that a worked solution marks as final, or None if it marks none."""
    if "####" in solution and "\n" not in (last := solution.rpartition("####")[2].strip()) and not _BOX.search(last):
        return last
    found = _boxes(solution) or _statements(solution)
    return _last_answer(solution, found, parts=1) if found else None


def only_value_in(sentence: str) -> str | None:
    """Return the value in a sentence such as "She sold 72 clips.", if it holds exactly one."""
    values = _VALUE.findall(sentence[:LONGEST_ANSWER])
    return values[0] if len(values) == 1 and len(sentence) <= LONGEST_ANSWER else None


def _boxes(text: str) -> list[_Found]:
    """Return the outermost boxes that hold something. A box that is never closed gives an empty answer."""
    boxes: list[_Found] = []
    position = 0
    while box := _BOX.search(text, position):
        position = box.end()
        if text.startswith("{", position):
            if (end := closing_brace(text, position)) is None:
                return [*boxes, _Found(box.start(), len(text), "")]
            content, position = text[position + 1 : end], end + 1
        elif unbraced := _UNBRACED.match(text, position):
            content, position = unbraced[0], unbraced.end()
        else:
            continue
        if content.strip():
            boxes.append(_Found(box.start(), position, content.strip()))
    return boxes


def _statements(text: str) -> list[_Found]:
    found = []
    for statement in _STATEMENT.finditer(text):
        said = (statement["tagged"] or statement["stated"] or "").strip()
        sentence = _SENTENCE_END.split(said)[0] if len(said) <= LONGEST_ANSWER else ""
        if (sentence := re.split(r",? (?:because|since)\b", sentence)[0]).strip():
            end = statement.end() if statement["tagged"] else statement.start("stated") + len(sentence)
            is_sentence = re.match(r"[A-Za-z][a-z]+ ", sentence) and is_prose(sentence) and _VALUE.search(sentence)
            found.append(_Found(statement.start(), end, _value_in(sentence) if is_sentence else sentence))
    return found


def _value_in(sentence: str) -> str:
    """Return the last value of a sentence, with any that are listed beside it. A denial gives nothing."""
    values = [_Found(*value.span(), value[0]) for value in _VALUE.finditer(sentence)]
    if not values or _DENIAL.search(sentence):
        return ""
    if "=" in sentence[values[-2].end if len(values) > 1 else 0 : values[-1].start] and " or " not in sentence:
        return values[-1].answer
    return _last_answer(sentence, values, parts=1)


def _last_answer(text: str, found: list[_Found], parts: int) -> str:
    """Join the last answer with those that the text lists beside it, as in "5 or 7"."""
    *earlier, last = found
    answers, start = [last.answer], last.start
    for before in reversed(earlier):
        joined, between = ", ".join(answers), text[before.end : start]
        if not joined or max(len(joined), len(between)) > LONGEST_ANSWER:
            break
        words = {word.lower() for word in prose_words(between)}
        is_listed = words <= _LINKING_WORDS and not (_SENTENCE_END.search(between) and re.search(r"[\d=]", between))
        is_same_sentence = not re.search(r"[.!?](?:\s|$)", between)
        lacks_parts = len(answers) < parts and len(parts_of(tidy(joined))) < parts
        if not (is_listed or (is_same_sentence and ("or" in words or lacks_parts))):
            break
        if before.answer != answers[0] or lacks_parts:
            answers.insert(0, before.answer)
        start = before.start
    return ", ".join(answers)
