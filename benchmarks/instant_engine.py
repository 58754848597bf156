"""A scripted vLLM that guesses a word at once: `PORT TOKENIZER_FOLDER`.

It is a bare ASGI application, so that it takes as little as it can from the processes being measured.
"""

import gc
import json
import random
import sys

import msgspec
import uvicorn
from tokenizers import Tokenizer

from benchmarks.workload import TOKENS_A_TURN, call_text, word_pools
from tokengym.serving.open_files import raise_open_file_limit


class Completion(msgspec.Struct):
    prompt: msgspec.Raw
    seed: int = 0


class InstantEngine:
    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")
        self.rng = random.Random(0)
        self.turns = [self._turn(guess) for guess in word_pools()[1]]
        self.generations = [self._generation(ids, logprobs) for _, _, ids, logprobs in self.turns]
        self.prompts: list[msgspec.Raw] = []
        """For chat requests, which bring no IDs: the prompts of one of our episodes, so that they are as long."""

    def _turn(self, guess: str) -> tuple[str, str, msgspec.Raw, msgspec.Raw]:
        nemotron = self.tokenizer.token_to_id("<SPECIAL_12>") is not None
        ids = self.tokenizer.encode(call_text(guess, nemotron) + ("<SPECIAL_12>" if nemotron else "<|im_end|>")).ids
        ids = self.tokenizer.encode(" so").ids * (TOKENS_A_TURN - len(ids)) + ids
        logprobs = [-self.rng.random() for _ in ids]
        return guess, self.tokenizer.decode(ids), *(msgspec.Raw(msgspec.json.encode(part)) for part in (ids, logprobs))

    def _generation(self, ids: msgspec.Raw, logprobs: msgspec.Raw) -> msgspec.Raw:
        pairs = zip(msgspec.json.decode(ids), msgspec.json.decode(logprobs), strict=True)
        content = [{"token": f"token_id:{id_}", "logprob": logprob} for id_, logprob in pairs]
        choice = {"index": 0, "token_ids": ids, "logprobs": {"content": content}, "finish_reason": "stop"}
        return msgspec.Raw(msgspec.json.encode({"request_id": "generation", "choices": [choice]}))

    async def __call__(self, scope, receive, send) -> None:
        body, more = b"", True
        while more:
            message = await receive()
            body, more = body + message.get("body", b""), message.get("more_body")
        match scope["path"]:
            case "/v1/completions":
                reply = self.complete(msgspec.json.decode(body, type=Completion))
            case "/v1/chat/completions":
                reply = self.chat(msgspec.json.decode(body))
            case "/inference/v1/generate":
                reply = self.rng.choice(self.generations)
            case "/prompts":
                reply, self.prompts = {}, msgspec.json.decode(body, type=list[msgspec.Raw])
            case _:
                reply = self.models()
        encoded = msgspec.json.encode(reply)
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(encoded))]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": encoded})

    def models(self) -> dict:
        return {"data": [{"id": "instant", "root": self.folder, "max_model_len": 131072}]}

    def complete(self, request: Completion) -> dict:
        _, text, ids, logprobs = self.turns[request.seed % len(self.turns)]
        choice = {"index": 0, "text": text, "token_ids": ids, "prompt_token_ids": request.prompt}
        choice |= {"logprobs": {"token_logprobs": logprobs}, "finish_reason": "stop"}
        choice |= {"weight_versions": [{"version": "default", "start": 0, "end": TOKENS_A_TURN}]}
        usage = {"completion_tokens": TOKENS_A_TURN, "prompt_tokens_details": {"cached_tokens": 0}}
        return {"choices": [choice], "usage": usage}

    def chat(self, request: dict) -> dict:
        """Once it has prompts, with the IDs on the message, which is the cheapest form for NeMo Gym."""
        guess, _, ids, logprobs = self.rng.choice(self.turns)
        turn = sum(message["role"] == "assistant" for message in request["messages"])
        function = {"name": "submit_guess", "arguments": json.dumps({"guess": guess})}
        message = {"role": "assistant", "content": None}
        message |= {"tool_calls": [{"id": f"call{turn}", "type": "function", "function": function}]}
        if self.prompts:
            message |= {"prompt_token_ids": self.prompts[turn], "generation_token_ids": ids}
            message |= {"generation_log_probs": logprobs}
        choice = {"index": 0, "finish_reason": "tool_calls", "message": message}
        return {"id": "chat", "object": "chat.completion", "created": 0, "model": "instant", "choices": [choice]}


if __name__ == "__main__":
    port, folder = sys.argv[1:]
    raise_open_file_limit()
    engine = InstantEngine(folder)
    gc.freeze()
    gc.set_threshold(100_000)
    options = {"lifespan": "off", "log_level": "warning", "access_log": False, "proxy_headers": False}
    uvicorn.run(engine, host="127.0.0.1", port=int(port), backlog=8192, **options)
