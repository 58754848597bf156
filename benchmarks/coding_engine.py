"""A scripted vLLM whose every turn is 4,000 tokens that end in a call: `TOKENIZER_FOLDER SECONDS PORT`.

It stands for a fleet on other machines, and yet shares this one's cores. So its replies are made beforehand.
"""

import asyncio
import gc
import json
import random
import sys
import time

import msgspec
import uvicorn
from msgspec import Raw
from tokenizers import Tokenizer

from benchmarks.workload import CODING_TOKENS, source_text
from tokengym.serving.open_files import raise_open_file_limit


class Body(msgspec.Struct):
    messages: list[Raw] = []


def sampled_turns(tokenizer: Tokenizer, tokens: int = CODING_TOKENS) -> list[tuple[list[int], list[float]]]:
    """The IDs and logprobs of some turns, each of which is source code and then a call."""
    call = json.dumps({"name": "read", "arguments": {"path": "file.py"}})
    ending, turns = tokenizer.encode(f"\n<tool_call>\n{call}\n</tool_call><|im_end|>").ids, []
    markers = tokenizer.get_added_tokens_decoder()
    for _ in range(max(16 * CODING_TOKENS // max(tokens, CODING_TOKENS), 1)):
        said = [id_ for id_ in tokenizer.encode(source_text(8 * tokens)).ids if id_ not in markers]
        ids = said[: tokens - len(ending)] + ending
        assert len(ids) == tokens
        turns.append((ids, [-random.random() for _ in ids]))
    return turns


class CodingEngine:
    def __init__(self, folder: str, seconds: float) -> None:
        self.folder, self.seconds, self.tokenizer = folder, seconds, Tokenizer.from_file(f"{folder}/tokenizer.json")
        self.turns = [self._encoded(*turn) for turn in sampled_turns(self.tokenizer)]
        self.busy: list[tuple[float, float]] = []
        self.prompts: list[Raw] = []
        """For chat requests, which bring no IDs: the prompts of one of our episodes, so that they are as long."""

    def _encoded(self, ids: list[int], logprobs: list[float]) -> dict[str, Raw]:
        content = [{"token": f"token_id:{id_}", "logprob": logprob} for id_, logprob in zip(ids, logprobs, strict=True)]
        # As vLLM writes them: a text and an offset for each token, whether or not the client wants those.
        listed = {"text_offset": list(range(len(ids))), "token_logprobs": logprobs}
        listed["tokens"] = [self.tokenizer.decode([id_]) for id_ in ids]
        listed["top_logprobs"] = [{token: logprob} for token, logprob in zip(listed["tokens"], logprobs, strict=True)]
        parts = {"ids": ids, "logprobs": logprobs, "content": content, "listed": listed}
        parts["text"] = self.tokenizer.decode(ids, skip_special_tokens=False)
        parts["said"] = parts["text"].rpartition("<tool_call>")[0]
        return {name: Raw(msgspec.json.encode(part)) for name, part in parts.items()}

    async def __call__(self, scope, receive, send) -> None:
        chunks, more = [], True
        while more:
            message = await receive()
            chunks.append(message.get("body", b""))
            more = message.get("more_body")
        encoded = msgspec.json.encode(await self.answer(scope["path"], b"".join(chunks)))
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(encoded))]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": encoded})

    async def answer(self, path: str, body: bytes) -> object:
        turn = random.choice(self.turns)
        if path == "/v1/completions":
            self.busy.append((began := time.monotonic(), began + self.seconds))
            start = body.index(b"[", body.index(b'"prompt":'))
            echo = Raw(body[start : body.index(b"]", start) + 1])
            await asyncio.sleep(self.seconds)
            choice = {"index": 0, "text": turn["text"], "logprobs": turn["listed"], "finish_reason": "stop"}
            choice |= {"prompt_token_ids": echo, "token_ids": turn["ids"]}
            choice |= {"weight_versions": [{"version": "default", "start": 0, "end": CODING_TOKENS}]}
            return {"choices": [choice], "usage": {"completion_tokens": CODING_TOKENS}}
        if path == "/inference/v1/generate":
            choice = {"index": 0, "token_ids": turn["ids"], "logprobs": {"content": turn["content"]}}
            return {"request_id": "generation", "choices": [choice | {"finish_reason": "stop"}]}
        if path == "/v1/chat/completions":
            return self.chat(msgspec.json.decode(body, type=Body).messages, turn)
        if path == "/prompts":
            self.prompts = msgspec.json.decode(body, type=list[Raw])
        if path == "/busy":
            busy, self.busy = self.busy, []
            return busy
        return {"data": [{"id": "instant", "root": self.folder, "max_model_len": 10**7, "owned_by": "vllm"}]}

    def chat(self, messages: list[Raw], turn: dict) -> dict:
        """The IDs are on the message, which is the cheapest form for NeMo Gym."""
        number = (len(messages) - 1) // 2
        function = {"name": "read", "arguments": json.dumps({"path": "file.py"})}
        message = {"role": "assistant", "content": turn["said"]}
        message |= {"tool_calls": [{"id": f"call{number}", "type": "function", "function": function}]}
        message |= {"prompt_token_ids": self.prompts[number], "generation_token_ids": turn["ids"]}
        choice = {
            "index": 0,
            "finish_reason": "tool_calls",
            "message": message | {"generation_log_probs": turn["logprobs"]},
        }
        return {"id": "chat", "object": "chat.completion", "created": 0, "model": "instant", "choices": [choice]}


if __name__ == "__main__":
    folder, seconds, port = sys.argv[1:]
    raise_open_file_limit()
    engine = CodingEngine(folder, float(seconds))
    gc.freeze()
    options = {"lifespan": "off", "log_level": "warning", "access_log": False, "proxy_headers": False}
    uvicorn.run(engine, host="127.0.0.1", port=int(port), backlog=8192, timeout_keep_alive=60, **options)
