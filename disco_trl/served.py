"""Ask a model behind an OpenAI-compatible server, through the official client."""

import json
import os
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from importlib.util import find_spec
from threading import BoundedSemaphore
from typing import TYPE_CHECKING, Any, NoReturn, Self
from urllib.parse import urlsplit

from .kinds import Fields, Record, Text

if TYPE_CHECKING:
    from openai import OpenAI

NO_WEIGHTS = (
    "A Served model gives text, but no token ids, probabilities or weights. It can be audited by its features, be a "
    "judge, or be a target's base model that is sampled with no proposal. For anything else, load the model itself."
)


class ServerError(OSError):
    """A server refused a request, or kept failing."""


@dataclass(frozen=True)
class Query:
    """One completion to ask for. A chat goes to the chat endpoint, and a string is continued as it is."""

    prompt: Text
    max_tokens: int
    temperature: float
    seed: int = 0
    template_kwargs: Fields = field(default_factory=dict)


@dataclass(frozen=True)
class Reply:
    """`tokens` is the server's own count. A reply is `finished` if the model ended it, and not a cap or a filter."""

    text: str
    tokens: int
    finished: bool


class Served:
    """A model behind an OpenAI-compatible server, for use wherever no log-probability is needed.

    Args:
        base_url: The API's root, such as `http://localhost:8000/v1`.
        model: The name that the server knows the model by.
        api_key: Sent to this server alone, and never saved or shown.
        api_key_env: Or the environment variable that holds the key. With neither, `OPENAI_API_KEY` is used for
            `https://api.openai.com`, and other servers get no key.
        concurrency: The most requests at once.
        max_retries: Further attempts after a lost connection, a rate limit or a server's error, with growing waits.
        timeout: Seconds to wait for one reply.
        extra_body: More fields for every request. They win over ours.
    """

    def __init__(
        self,
        base_url: str,
        model: str,
        *,
        api_key: str | None = None,
        api_key_env: str | None = None,
        concurrency: int = 16,
        max_retries: int = 5,
        timeout: float = 300.0,
        extra_body: Fields | None = None,
    ) -> None:
        if find_spec("openai") is None:
            raise ImportError("Served needs the `served` extra: pip install 'disco-trl[served]'")
        url = urlsplit(str(base_url))
        if url.scheme not in ("http", "https") or not url.hostname:
            raise ValueError("Served takes the server's URL first, such as http://localhost:8000/v1, then the model.")
        if url.username or url.password or url.query:
            raise ValueError("base_url must hold no password or query, since errors show it. Use api_key_env.")
        if not (isinstance(model, str) and model):
            raise ValueError(f"Served needs the name that the server knows the model by, not {model!r}.")
        if not (isinstance(concurrency, int) and concurrency >= 1):
            raise ValueError(f"concurrency={concurrency!r} must be a whole number, at least 1.")
        self.base_url, self.model, self.concurrency = base_url, model, concurrency
        self.max_retries, self.timeout, self.extra_body = max_retries, timeout, dict(extra_body or {})
        self._is_openai = (url.scheme, url.hostname) == ("https", "api.openai.com")
        self._key = _key(api_key, api_key_env, self._is_openai)
        self._slots = BoundedSemaphore(concurrency)
        # For text and for chats, the place in `_dialects` of the fields that this server takes.
        self._dialect: dict[bool, int] = {}

    def __str__(self) -> str:
        return self.model

    def __repr__(self) -> str:
        return f"Served({self.base_url!r}, {self.model!r})"

    def __deepcopy__(self, memo: dict) -> Self:
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError("A Served model is not pickled, since it may hold a key. Make one in each process.")

    def replies(self, queries: Sequence[Query]) -> Iterator[Reply]:
        """One for each query, in order. After a failure, no further request starts."""
        errors: list[ServerError] = []

        def ask(query: Query) -> Reply:
            with self._slots:
                if errors:
                    raise errors[0]
                try:
                    return self._ask(query)
                except ServerError as error:
                    errors.append(error)
                    raise

        # A wrong name, key or field then costs one request.
        first = int(bool(queries) and not self._dialect)
        yield from map(ask, queries[:first])
        pool = ThreadPoolExecutor(self.concurrency)
        try:
            yield from pool.map(ask, queries[first:])
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    @cached_property
    def _client(self) -> OpenAI:
        import openai

        # The client reads these from the environment, where they are meant for OpenAI.
        custom = [line.partition(":")[0].strip() for line in os.environ.get("OPENAI_CUSTOM_HEADERS", "").splitlines()]
        withheld = [] if self._is_openai else ["OpenAI-Organization", "OpenAI-Project", *filter(None, custom)]
        key = self._key or "none"
        headers: Record = {name: openai.Omit() for name in withheld if name.lower() != "authorization"}
        return openai.OpenAI(
            base_url=self.base_url,
            api_key=key,
            max_retries=self.max_retries,
            timeout=self.timeout,
            default_headers={**headers, "Authorization": f"Bearer {key}"},
        )

    def _ask(self, query: Query) -> Reply:
        import openai

        is_chat, dialects, problem = not isinstance(query.prompt, str), _dialects(query), ""
        for place in [self._dialect[is_chat]] if is_chat in self._dialect else range(len(dialects)):
            try:
                reply = self._send(query, dialects[place])
            except openai.APIError as error:
                status = getattr(error, "status_code", None)
                problem = f"{error} {error.__cause__ or ''}".strip()
                if status in (400, 422):
                    continue
                problem += _ADVICE.get(status, "")
                break
            if is_chat not in self._dialect and "seed" not in dialects[place] and not self._is_openai:
                warnings.warn(f"{self!r} refuses top_k, so any default of its own still applies.", stacklevel=2)
            self._dialect[is_chat] = place
            return reply
        # Raised out here, so that no traceback holds the client's error: a server may quote the key.
        problem = problem.replace(self._key, "***") if self._key else problem
        raise ServerError(f"{self!r} failed on {'a chat' if is_chat else 'a text prompt'}: {ascii(problem[:600])}")

    def _send(self, query: Query, fields: Fields) -> Reply:
        template = {"chat_template_kwargs": query.template_kwargs} if query.template_kwargs else {}
        path, key = ("/completions", "prompt") if isinstance(query.prompt, str) else ("/chat/completions", "messages")
        body = {"model": self.model, key: query.prompt, "temperature": query.temperature, "top_p": 1.0, **fields}
        answer: Any = self._client.post(path, cast_to=object, body={**body, **template, **self.extra_body})
        try:
            choice = answer["choices"][0]
            message = {"content": choice["text"]} if key == "prompt" else choice["message"]
            text = message.get("content") or message.get("refusal")
            return Reply(text or "", int(answer["usage"]["completion_tokens"]), choice["finish_reason"] == "stop")
        except LookupError, TypeError, AttributeError:
            raise ServerError(f"{self!r} gave no completion or token count. Is base_url the API's root?") from None


_ADVICE: dict[int | None, str] = {
    401: " Give the key as api_key, or name its variable in api_key_env.",
    404: " Check the model's name, and that base_url ends in /v1. Many hosted models take only chats.",
}


def _key(given: str | None, variable: str | None, is_openai: bool) -> str | None:
    if given is not None and variable is not None:
        raise ValueError("Give api_key or api_key_env, not both.")
    if given is None and (variable or is_openai):
        given = os.environ.get(variable or "OPENAI_API_KEY")
        if not given:  # The name is not shown, in case the key itself was put there.
            raise ValueError(f"{'The variable in api_key_env' if variable else 'OPENAI_API_KEY'} is not set.")
    key = given and given.strip()
    if key and not (key.isascii() and key.isprintable()):
        raise ValueError("The API key holds a line break, or another character that a header cannot carry.")
    return key


def _dialects(query: Query) -> list[Record]:
    """Ways to ask for untruncated sampling, in the order to try them.

    The protocol has no field for it, and servers take top-k and its like from the model's own defaults. The first is
    for vLLM and its kind, and the second for `transformers serve`. The rest are for servers that refuse such fields.
    """
    pure, cap = {"min_p": 0.0, "repetition_penalty": 1.0}, {"max_tokens": query.max_tokens}
    config = json.dumps({"do_sample": query.temperature > 0, "top_k": 0, "num_beams": 1, **pure})
    return [
        {**cap, "seed": query.seed, "top_k": -1, **pure},
        {**cap, "seed": query.seed, "generation_config": config},
        cap,
        cap if isinstance(query.prompt, str) else {"max_completion_tokens": query.max_tokens},
    ]
