"""Putting many questions to a model at once, and never the same one twice."""

import asyncio
import hashlib
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, aclosing, contextmanager, suppress
from pathlib import Path

import platformdirs

from phys2real.core.errors import InputError, Phys2RealError
from phys2real.core.files import read_record, require_writable, write_record
from phys2real.core.terminal import Progress, note
from phys2real.estimation.vision.question import Provider, Question, Reply

GRACE_SECONDS = 15
"""How long Ctrl-C waits for the replies that are on their way, since they are paid for."""


def cache_folder() -> Path:
    """The folder in which every reply is kept, under a digest of its question."""
    return platformdirs.user_cache_path("phys2real") / "replies"


@contextmanager
def _ctrl_c_left_to_asyncio() -> Iterator[None]:
    """Restore Python's own handler of Ctrl-C for a while. Only then does asyncio turn it into a cancellation."""
    handler = signal.getsignal(signal.SIGINT)
    with ExitStack() as stack:
        if callable(handler) and threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, signal.SIGINT, handler)
            signal.signal(signal.SIGINT, signal.default_int_handler)
        yield


class QueryBatch:
    """Questions for one provider, with their replies. Each is cached as it arrives, if it `is_final`."""

    def __init__(self, provider: Provider, questions: Sequence[Question]) -> None:
        self._provider = provider
        self._questions = questions
        self.replies: dict[Question, Reply] = {}
        for question in questions:
            with suppress(InputError):  # absent or damaged, so it is asked again
                reply = read_record(self._path(question), Reply, "")
                if reply.is_final(provider.max_tokens):
                    self.replies[question] = reply
        self.to_ask = [question for question in questions if question not in self.replies]

    @property
    def _new_replies(self) -> list[Reply]:
        return [self.replies[question] for question in self.to_ask if question in self.replies]

    @property
    def input_tokens(self) -> int:
        """The tokens sent so far. Replies from the cache cost none."""
        return sum(reply.input_tokens for reply in self._new_replies)

    @property
    def output_tokens(self) -> int:
        """The tokens received so far. Replies from the cache cost none."""
        return sum(reply.output_tokens for reply in self._new_replies)

    def run(self, on_reply: Callable[[int], None], notify: Callable[[str], None]) -> None:
        """Fill `replies`, in the questions' order, once the provider is prepared. `on_reply` gets their count."""
        if self.to_ask:
            require_writable(cache_folder(), "Point XDG_CACHE_HOME at a folder that can hold the replies.")
            cache_folder().mkdir(parents=True, exist_ok=True)
            with _ctrl_c_left_to_asyncio():
                asyncio.run(self._ask_all(on_reply, notify))
        self.replies = {question: self.replies[question] for question in self._questions}

    def _path(self, question: Question) -> Path:
        asked = (self._provider.origin, self._provider.model, question.prompt, question.repeat, question.seed)
        digest = hashlib.sha256(repr(asked).encode() + question.photo.jpeg + question.drawing)
        return cache_folder() / f"{digest.hexdigest()}.json"

    async def _ask_all(self, on_reply: Callable[[int], None], notify: Callable[[str], None]) -> None:
        waiting = deque(self.to_ask)
        failures = []

        async def work() -> None:
            while waiting:
                question = waiting.popleft()
                try:
                    self.replies[question] = await self._provider.ask(question)
                except Phys2RealError as error:
                    failures.append(error)
                    waiting.clear()
                else:
                    if self.replies[question].is_final(self._provider.max_tokens):
                        write_record(self._path(question), self.replies[question])
                    on_reply(len(self.replies))
                await asyncio.sleep(0)  # a local model never yields, and Ctrl-C is noticed only when something does

        async with aclosing(self._provider):
            workers = asyncio.gather(*(work() for _ in range(self._provider.concurrency)))
            try:
                await asyncio.shield(workers)
            except asyncio.CancelledError:
                waiting.clear()
                notify(f"Waiting up to {GRACE_SECONDS} s for replies on their way. Ctrl-C again leaves at once.")
                with suppress(TimeoutError):
                    await asyncio.wait_for(workers, GRACE_SECONDS)
                raise
        if failures:
            raise failures[0]


def ask(provider: Provider, questions: Sequence[Question]) -> QueryBatch:
    """Get a reply to every question, and say what that costs."""
    batch = QueryBatch(provider, questions)
    if batch.to_ask:
        provider.prepare()
    note(f"Making {len(batch.to_ask)} requests to {provider.model}; {len(batch.replies)} replies are cached.")
    try:
        with Progress(brief=True) as progress:
            progress.show("replies", len(batch.replies), len(questions))
            batch.run(lambda done: progress.show("replies", done, len(questions)), note)
    except KeyboardInterrupt:
        raise Phys2RealError(
            f"Stopped. The same command carries on from {len(batch.replies)} cached replies."
        ) from None
    finally:
        if batch.input_tokens or batch.output_tokens:
            note(f"Used {batch.input_tokens:,} input and {batch.output_tokens:,} output tokens.")
    return batch
