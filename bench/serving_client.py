"""Requests to a vLLM server in a lab. Prompts and answers are tokens, never words."""

import http.client
import json
import random
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any

from serving_lab import Fault, Lab
from serving_models import Model

HOST, PORT = "127.0.0.1", 8000
SPECIAL_TOKENS = 3

Tokens = list[int]


@dataclass
class Text:
    tokens: Tokens
    logprobs: list[float]


def text_of(choice: dict[str, Any]) -> Text:
    logprobs = choice["logprobs"]["token_logprobs"] if choice["logprobs"] else []
    return Text(choice["token_ids"], logprobs)


def prompts(model: Model, count: int, length: int, seed: int = 0) -> list[Tokens]:
    chance = random.Random(f"{count} {length} {seed}")
    ordinary = range(SPECIAL_TOKENS, model.vocabulary)
    return [chance.choices(ordinary, k=length) for _ in range(count)]


class Client:
    """A server that is silent for `patience` seconds is a Fault."""

    def __init__(self, lab: Lab, patience: float) -> None:
        self.lab, self.patience = lab, patience

    @contextmanager
    def _open(self, path: str, body: object = None) -> Iterator[http.client.HTTPResponse]:
        with closing(http.client.HTTPConnection(HOST, PORT)) as connection:
            try:
                connection.sock = self.lab.socket()
                connection.sock.settimeout(self.patience)
                connection.sock.connect((HOST, PORT))
                if body is None:
                    connection.request("GET", path)
                else:
                    headers = {"Content-Type": "application/json"}
                    connection.request("POST", path, json.dumps(body).encode(), headers)
                response = connection.getresponse()
                if response.status != http.HTTPStatus.OK:
                    raise Fault(f"{path} gave {response.status}: {response.read(500)!r}")
                yield response
            except TimeoutError as error:
                raise Fault(f"{path} gave no answer for {self.patience:g} s") from error
            except (OSError, http.client.HTTPException) as error:
                raise Fault(f"{path} failed: {error!r}") from error

    def _complete(self, batch: Sequence[Tokens], count: int, **more: object) -> Any:
        with self._open("/v1/completions", request_for(batch, count) | more) as response:
            return sorted(json.load(response)["choices"], key=lambda choice: choice["index"])

    def version(self) -> str:
        with self._open("/version") as response:
            return str(json.load(response)["version"])

    def generate(self, batch: Sequence[Tokens], count: int, **more: object) -> list[Text]:
        """`count` tokens for each prompt: the likeliest, unless `more` has a temperature."""
        texts = [text_of(choice) for choice in self._complete(batch, count, **more)]
        lengths = [len(text.tokens) for text in texts]
        if lengths != [count] * len(batch):
            raise Fault(f"{len(batch)} prompts got {lengths} tokens, and not {count} each")
        return texts

    def stream(self, prompt: Tokens, count: int) -> Iterator[Text]:
        """The likeliest tokens and their logprobs, in pieces as they come."""
        request = request_for([prompt], count) | {"stream": True, "logprobs": 1}
        with self._open("/v1/completions", request) as response:
            for line in response:
                if not line.startswith(b"data: {"):
                    continue
                event = json.loads(line.removeprefix(b"data: "))
                if "error" in event:
                    raise Fault(f"the stream broke off: {event['error']}")
                yield text_of(event["choices"][0])

    def score(self, tokens: Tokens) -> list[float]:
        """Teacher forcing: the logprob of each token but the first, given those before it."""
        places = self._complete([tokens], 1, prompt_logprobs=0)[0]["prompt_logprobs"]
        pairs = zip(places[1:], tokens[1:], strict=True)
        return [place[str(token)]["logprob"] for place, token in pairs]

    def decoding_errors(self, judge: "Client", batch: Sequence[Tokens], count: int) -> list[float]:
        """Samples texts here, and returns how far each token's logprob is from the judge's.

        With random weights the likeliest tokens soon repeat, and so would the errors.
        """
        texts = self.generate(batch, count, logprobs=1, temperature=1, seed=1)
        errors = []
        for prompt, text in zip(batch, texts, strict=True):
            judged = judge.score(prompt + text.tokens)[-count:]
            errors += [own - other for own, other in zip(text.logprobs, judged, strict=True)]
        return errors


def request_for(batch: Sequence[Tokens], count: int) -> dict[str, object]:
    return {
        "prompt": batch,
        "max_tokens": count,
        "temperature": 0,
        "ignore_eos": True,
        "return_token_ids": True,
    }
