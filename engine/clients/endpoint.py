"""`--endpoint`: a language model whose requests are answered by a server, through the `openai` client."""

import hashlib
import logging
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from typing import Any, Self

import openai
from anyio.from_thread import BlockingPortal, start_blocking_portal

from engine.clients.chat_api import EXTRA_FIELDS, NoAnswer, Reply, decoding_fields, parse_response, read_reply
from engine.clients.limits import servable
from engine.clients.served_info import ServedInfo
from engine.errors import InputError, ProcessLost
from engine.requests import Generate, Request, Result, Score, Usage, successes
from evalsuite.samples import text_hash

log = logging.getLogger(__name__)

RETRIES = 10  # the client's waits add up to about a minute, which is what a rate limit lasts
PROBE_RETRIES = 2
_TIMEOUT = openai.Timeout(1800, connect=5)  # seconds. Nothing arrives until a long thought has ended
_PROBE = [{"role": "user", "content": "Say OK."}]
_PROBE_BUDGET = 16
_LONGEST_ERROR = 400  # characters


class Endpoint:
    """It sends nothing before `load` or `run`."""

    stop_ids = frozenset[int]()
    device, dtype, backend = "server", "unknown", "endpoint"
    chunk_size = None

    def __init__(self, info: ServedInfo) -> None:
        self._info, self._model, self._server = info, info.name, info.server
        self._has_answered = False
        self.window, self.tokenizer = info.window, info.tokenizer
        # Two servers may give one name to different weights or settings.
        self.fingerprint = text_hash(f"{self._model} at {self._server.url}")

    def load(self) -> Self:
        """Sends one short request, to see that the URL, the key and the model's name are right."""
        if not self._has_answered:
            with self._connection() as (portal, client):
                if error := portal.call(self._probe, client, {}):
                    raise self._stop(error)
            self._has_answered = True
        return self

    def check(self, length: int, scaling: str = "native", *, generates: bool = True) -> str:
        """Any length passes, since only the server knows its limit."""
        servable(Generate([0], max_new_tokens=1, scaling=scaling) if generates else Score([0, 0]))
        return ""

    def run(
        self,
        requests: Iterable[Request],
        *,
        progress: Callable[[float], object] | None = None,
        on_error: Callable[[int, Exception], object] | None = None,
    ) -> Iterator[tuple[int, Result]]:
        listed = list(map(servable, requests))
        for name in EXTRA_FIELDS:
            if any(name in decoding_fields(request) for request in listed):
                log.warning("%s is sent, but is not in OpenAI's API. Check that the server applies it.", name)
        return successes(self._outcomes(listed, progress), on_error)

    def _outcomes(
        self, requests: Sequence[Generate], progress: Callable[[float], object] | None
    ) -> Iterator[tuple[int, Result | Exception]]:
        # Equal requests are sent once, so that a method which cuts nothing costs nothing and differs nowhere.
        alike: dict[bytes, list[tuple[int, int]]] = defaultdict(list)
        for index, request in enumerate(requests):
            sent, cut_tokens = self._as_sent(request)
            key = hashlib.sha256(repr((decoding_fields(sent), sent.stop_strings)).encode())
            key.update(array("i", sent.tokens))
            alike[key.digest()].append((index, cut_tokens))
        waiting, finished = iter(alike.values()), 0
        running: dict[Future[Reply | NoAnswer], list[tuple[int, int]]] = {}
        with self._connection() as (portal, client):
            while True:
                for group in islice(waiting, self._info.concurrency - len(running)):
                    sent, _ = self._as_sent(requests[group[0][0]])
                    running[portal.start_task_soon(self._ask, client, sent)] = group
                if not running:
                    return
                done = wait(running, return_when=FIRST_COMPLETED).done
                # Answers that have been paid for are handed on before an error stops the run.
                for future in sorted(done, key=lambda future: future.exception() is not None):
                    outcome = future.result()
                    for index, cut_tokens in running.pop(future):
                        usage = Usage(cut_tokens=cut_tokens)
                        yield index, replace(outcome, usage=usage) if isinstance(outcome, Reply) else outcome
                    finished += 1
                if progress:
                    progress(finished / len(alike))

    def _as_sent(self, request: Generate) -> tuple[Generate, int]:
        """With the number of tokens that its method cut."""
        pieces = self._info.cut(request)
        return servable(pieces.requests[0]), pieces.cut_tokens

    @contextmanager
    def _connection(self) -> Iterator[tuple[BlockingPortal, openai.AsyncOpenAI]]:
        """Requests are tasks on another thread's event loop, since a task can be cancelled at any time."""
        client = openai.AsyncOpenAI(
            base_url=self._server.url,
            api_key=self._server.key_to_send(),
            timeout=_TIMEOUT,
            max_retries=RETRIES,
            # A redirect would send the prompts to a host that the user did not name.
            http_client=openai.DefaultAsyncHttpxClient(follow_redirects=False),
        )
        with start_blocking_portal() as portal, portal.wrap_async_context_manager(client):
            yield portal, client

    async def _ask(self, client: openai.AsyncOpenAI, request: Generate) -> Reply | NoAnswer:
        """Returns a failure of this request alone, and raises one that every request would meet."""
        fields = decoding_fields(request)
        try:
            response = await self._post(client, self.tokenizer.messages(request.tokens), fields)
        except (openai.APIError, NoAnswer) as error:
            # Status codes do not tell the two apart: servers give 400 for a long prompt and for a wrong name.
            if not (general := await self._probe(client, fields)):
                return NoAnswer(self._describe(error))
            raise self._stop(general) from None
        try:
            reply = read_reply(response, request.stop_strings, self.tokenizer)
        except NoAnswer as error:
            return NoAnswer(self._describe(error))
        self._warn_of_doubts(request, reply)
        return reply

    async def _probe(self, client: openai.AsyncOpenAI, fields: Mapping[str, Any]) -> Exception | None:
        """The error that even a short request with these fields meets."""
        short = {**fields, "max_completion_tokens": _PROBE_BUDGET}
        try:
            await self._post(client.with_options(max_retries=PROBE_RETRIES), _PROBE, short)
        except (openai.APIError, NoAnswer) as error:
            return error
        return None

    async def _post(
        self, client: openai.AsyncOpenAI, messages: Any, fields: Mapping[str, Any]
    ) -> dict[str, Any]:
        response = await client.chat.completions.with_raw_response.create(
            model=self._model, messages=messages, extra_body=fields
        )
        return parse_response(self._server.without_key(response.text))

    def _describe(self, error: Exception) -> str:
        if isinstance(error, openai.APIStatusError):
            said = error.body.get("message") if isinstance(error.body, dict) else None
            text = f"status {error.status_code}: {said or error.response.text}"
        elif isinstance(error, openai.APIConnectionError):
            text = f"{error.message} {error.__cause__ or ''}"
        else:
            text = str(error)
        return " ".join(self._server.without_parts_of_key(text).split())[:_LONGEST_ERROR].rstrip(".:")

    def _stop(self, error: Exception) -> InputError | ProcessLost:
        """What ends the run, after an error that every request would meet."""
        server, hint = self._server, ""
        if isinstance(error, openai.AuthenticationError | openai.PermissionDeniedError):
            hint = f". Check the key in {server.key_variable}" + ", which is not set" * (not server.key)
        elif isinstance(error, openai.NotFoundError | NoAnswer):
            hint = ". Check the model's name, and the URL, which most often ends in /v1"
        kind = ProcessLost if _may_pass(error) else InputError
        return kind(f"{server.url} does not answer for {self._model} ({self._describe(error)}){hint}")

    def _warn_of_doubts(self, request: Generate, reply: Reply) -> None:
        """Of what can spoil a score though the server reports no error."""
        if reply.prompt_tokens and reply.prompt_tokens < 0.7 * len(request.tokens) - 64:
            log.warning(
                "The server counts far fewer tokens in some prompts than --tokenizer does. Either its "
                "tokenizer is another, or it cuts prompts: see served_prompt_tokens in the samples."
            )
        if (reply.output_tokens or 0) > request.max_new_tokens:
            log.warning("Some outputs pass their budget, so the server may ignore max_completion_tokens.")
        if reply.unfinished_thought:
            log.warning("Some outputs end inside a thought, and so have no answer. --thinking N gives room.")


def _may_pass(error: Exception) -> bool:
    """Whether the same command may work later."""
    return isinstance(error, openai.APIConnectionError | openai.RateLimitError | openai.InternalServerError)
