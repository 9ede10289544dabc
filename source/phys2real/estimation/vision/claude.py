"""Asking Claude through Anthropic's API."""

import asyncio
import base64
import itertools
import random
import time
from typing import Literal

import anthropic
from anthropic.types import ImageBlockParam, TextBlockParam

from phys2real.core.errors import InputError, Phys2RealError
from phys2real.estimation.vision.queries import DRAWING_LABEL, PHOTO_LABEL, ComAnswer, Question, Reply, ReplyFault

MAX_TOKENS = 8000
"""The default limit on a reply. The answer is short, but a model may think at length first."""
MAX_ATTEMPTS = 6
SCHEMA_ATTEMPTS = 3
"""A question is sent up to this many times while the API fails to hold the reply to the schema."""
FIRST_WAIT = 1.0
"""The wait before the first retry [s]. It doubles each time, unless the server names a wait."""
_FAULTS: dict[str | None, ReplyFault] = {
    "schema_enforcement_failed": "malformed",
    "refusal": "refused",
    "max_tokens": "cut off",
    "model_context_window_exceeded": "cut off",
}
_PROXY_REMEDY = "Check the network's proxy or sign-in page, and ANTHROPIC_BASE_URL."


def _is_spend_limit(error: anthropic.APIStatusError) -> bool:
    """Such a 429 lasts until the limit is raised or the month ends."""
    match error.body:
        case {"error": {"details": {"error_code": str(code)}}} | {"error": {"error_code": str(code)}}:
            return code.endswith("spend_limit_reached")
    return False


def _text(text: str) -> TextBlockParam:
    return {"type": "text", "text": text}


def _image(content: bytes, kind: Literal["image/jpeg", "image/png"]) -> ImageBlockParam:
    return {
        "type": "image",
        "source": {"type": "base64", "media_type": kind, "data": base64.b64encode(content).decode()},
    }


class Claude:
    """A `Provider` that asks Anthropic's API. ANTHROPIC_API_KEY holds the key, and ANTHROPIC_BASE_URL may name a
    gateway.

    Args:
        model: The model's name in the API.
        concurrency: The number of requests in flight at once.
        timeout: The time limit for one question, with all its retries [s].
        max_tokens: The limit on a reply. If None: `MAX_TOKENS`.
    """

    def __init__(self, model: str, concurrency: int, timeout: float, max_tokens: int | None = None) -> None:
        self.model = model
        self.max_tokens = max_tokens or MAX_TOKENS
        self.concurrency = concurrency
        self._timeout = timeout
        try:
            # The SDK's own retries obey any Retry-After, even one of hours.
            self._client = anthropic.AsyncAnthropic(max_retries=0, timeout=timeout)
        except anthropic.AnthropicError as error:
            raise InputError(f"Cannot load Anthropic's credentials ({error}). Set ANTHROPIC_API_KEY.") from None
        self.origin = str(self._client.base_url)
        self._host = self._client.base_url.host
        self._secret = self._client.api_key or self._client.auth_token or ""

    def prepare(self) -> None:
        if not (self._secret or self._client.credentials):
            raise InputError("There is no API key. Set ANTHROPIC_API_KEY, or run an open model with --provider local.")
        if not all("!" <= character <= "~" for character in self._secret):
            raise InputError(
                "The API key holds a space, a line break or a non-ASCII character. Set ANTHROPIC_API_KEY again."
            )

    async def aclose(self) -> None:
        await self._client.close()

    async def ask(self, question: Question) -> Reply:
        """The first reply that keeps to the schema, or else the last; with the tokens of them all."""
        deadline = time.monotonic() + self._timeout
        replies = [await self._send_with_retries(question, deadline)]
        while replies[-1].fault == "malformed" and len(replies) < SCHEMA_ATTEMPTS:
            replies.append(await self._send_with_retries(question, deadline))
        tokens = {
            "input_tokens": sum(reply.input_tokens for reply in replies),
            "output_tokens": sum(reply.output_tokens for reply in replies),
        }
        return replies[-1].model_copy(update=tokens)

    async def _send_with_retries(self, question: Question, deadline: float) -> Reply:
        """Send the question, and try again after a lost connection, a rate limit or a server's error."""
        for attempt in itertools.count(1):
            wait = FIRST_WAIT * 2 ** (attempt - 1) * random.uniform(0.75, 1.0)
            try:
                return await asyncio.wait_for(self._send(question), deadline - time.monotonic())
            except (TimeoutError, anthropic.APITimeoutError):
                raise Phys2RealError(
                    f"The request timed out: {self._host} did not answer. Check the network, or raise --timeout."
                ) from None
            except anthropic.APIConnectionError:
                failure = Phys2RealError(f"Cannot connect to {self._host}. {_PROXY_REMEDY}")
            except anthropic.APIStatusError as error:
                failure = self._explain(error)
                is_passing = error.status_code >= 500 or error.status_code in (408, 409, 429)
                if not is_passing or _is_spend_limit(error):
                    raise failure from None
                retry_after = error.response.headers.get("retry-after", "")
                if retry_after.replace(".", "", 1).isdecimal():  # it may also be a date
                    wait = float(retry_after)
            if attempt == MAX_ATTEMPTS or time.monotonic() + wait >= deadline:
                break
            await asyncio.sleep(wait)
        raise failure

    async def _send(self, question: Question) -> Reply:
        content: list[TextBlockParam | ImageBlockParam] = [
            _text(PHOTO_LABEL),
            _image(question.photo.jpeg, "image/jpeg"),
            _text(DRAWING_LABEL),
            _image(question.drawing, "image/png"),
            _text(question.prompt),
        ]
        try:  # not `messages.parse`, which reports a refusal as a validation error
            message = await self._client.messages.create(
                model=self.model,
                max_tokens=self.max_tokens,
                messages=[{"role": "user", "content": content}],
                output_config={"format": {"type": "json_schema", "schema": anthropic.transform_schema(ComAnswer)}},
            )
            return Reply(
                text=self._redact("".join(block.text for block in message.content if block.type == "text")),
                fault=_FAULTS.get(message.stop_reason),
                input_tokens=message.usage.input_tokens,
                output_tokens=message.usage.output_tokens,
                category=getattr(message.stop_details, "category", None),
            )
        except (AttributeError, TypeError, ValueError):  # the SDK does not check what a status of 200 carries
            raise Phys2RealError(
                f"{self._host} sent a web page or other text, not the API's reply. {_PROXY_REMEDY}"
            ) from None

    def _explain(self, error: anthropic.APIStatusError) -> Phys2RealError:
        status = error.status_code
        if _is_spend_limit(error):
            return Phys2RealError(
                f"The account has reached its spend limit ({status}). Raise it in the Console, or use --provider local."
            )
        if status == 429:
            return Phys2RealError("The API's rate limit was reached (429). Wait a while, or lower --concurrency.")
        if status == 529:
            return Phys2RealError("The API is overloaded (529). Try again in a few minutes.")
        details = error.body.get("error") if isinstance(error.body, dict) else None
        if not isinstance(details, dict):
            return Phys2RealError(f"{self._host} sent a web page ({status}), not the API's reply. {_PROXY_REMEDY}")
        if status == 401:
            return InputError("The API key was refused (401). Check ANTHROPIC_API_KEY.")
        if status == 404:
            return InputError(f"The API has no model {self.model!r} for this key (404). Choose another --model.")
        message = self._redact(str(details.get("message")))[:300]
        if status >= 500:
            remedy = "Try again in a few minutes."
        else:
            remedy = "Check --model, and the account's access and credit."
        return Phys2RealError(f"The API answered {status}: {message} {remedy}")

    def _redact(self, text: str) -> str:
        """Hide the key, which a gateway may echo. A very short one is a placeholder, and would match ordinary words."""
        return text.replace(self._secret, "[key]") if len(self._secret) >= 8 else text
