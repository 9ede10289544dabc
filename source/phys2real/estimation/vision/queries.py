"""Asking a vision-language model where the centre of mass is: the prompt, the cache of replies, and their validation.

Each request holds one photo, a drawing of the object from above on its own axes, its size, mass and centroid, and the
user's note. The answer is on the drawing's axes, so the photo may be taken from any side. If the object's two ends have
the same shape, only the note can tell the model which is which.

Replies are cached as they arrive, so an interrupted command asks only for what is missing. A refusal is never cached,
and a reply that was cut off is asked for again only with a higher limit on tokens.
"""

import asyncio
import hashlib
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, aclosing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol

import platformdirs
import shapely
import trimesh
from pydantic import AliasChoices, BaseModel, ConfigDict, Field, ValidationError

from phys2real.core.belief import Belief
from phys2real.core.errors import InputError, Phys2RealError
from phys2real.core.files import Record, read_record, require_writable, write_record
from phys2real.core.photos import Photo
from phys2real.core.reports import to_png
from phys2real.core.terminal import Progress, note
from phys2real.core.top_view import centimetres, object_from_above
from phys2real.objects.model import PushObject

type ReplyFault = Literal["refused", "cut off", "malformed"]
type Fault = ReplyFault | Literal["outside the object", "sigma of zero", "sigma too large"]

PHOTO_LABEL = "The photo:"
DRAWING_LABEL = "The drawing:"
_PROMPT = """\
A robot will push this object across a table, and needs to know where its centre of mass is.

The photo may be taken from any side, and the object may be turned any way in it, or lie on its other face. The \
drawing shows the same object from directly above, on axes in centimetres. It shows the shape only, not the materials. \
The object spans x = {left:.1f} to {right:.1f} cm and y = {bottom:.1f} to {top:.1f} cm, is {height:.1f} cm high and \
weighs {grams:.0f} g. If its density were uniform, it would balance at x = {x:.1f} cm, y = {y:.1f} cm.
{note}
Match the parts in the photo to the parts in the drawing. Judge what each is made of, whether it is solid, and what \
may be hidden in it. Estimate each part's share of the mass, and take the weighted mean of their positions on the \
drawing's axes. Do not settle for the middle unless the materials suggest it.

For each axis, give the standard deviation of your error: the truth should lie within it two times out of three. If \
the photo does not show the drawn object, say so, and give both deviations as 0.

Reply with one JSON object and nothing else. Its keys are "explanation" (a short one, for the owner), and the numbers \
"x_cm", "y_cm", "sigma_x_cm" and "sigma_y_cm"."""


class ComAnswer(BaseModel):
    """A centre of mass on the drawing's axes."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    # The API may refuse a property that asks for the model's reasoning. An open model may still answer with one.
    explanation: str = Field(
        description="A short explanation: the object's parts, their materials and their shares of the mass.",
        validation_alias=AliasChoices("explanation", "reasoning"),
    )
    x_cm: float
    y_cm: float
    sigma_x_cm: float = Field(description="Standard deviation of the error in x_cm.")
    sigma_y_cm: float = Field(description="Standard deviation of the error in y_cm.")


@dataclass(frozen=True)
class Question:
    """One request to a model. Questions that differ only in `repeat` or `seed` are sampled and cached apart."""

    photo: Photo
    drawing: bytes
    """A PNG of the object from above, on axes in centimetres."""
    prompt: str
    repeat: int
    seed: int


class Reply(Record):
    """A model's raw reply, before it is validated."""

    text: str
    fault: ReplyFault | None
    input_tokens: int
    output_tokens: int
    category: str | None = None
    """Why it was refused, if the provider says."""

    def is_final(self, max_tokens: int) -> bool:
        """Whether this reply may be cached and used again, when the limit on a reply is `max_tokens`."""
        return self.fault is None or (self.fault == "cut off" and self.output_tokens >= max_tokens)


class Provider(Protocol):
    """A vision-language model that can be asked questions."""

    model: str
    origin: str
    """Where the model is served. It is part of the cache's key."""
    concurrency: int
    """How many questions may be asked at a time."""
    max_tokens: int
    """The limit on a reply."""

    def prepare(self) -> None:
        """Load the model or check the credentials. It is called once, and only if there is something to ask."""

    async def ask(self, question: Question) -> Reply: ...

    async def aclose(self) -> None: ...


def write_questions(
    obj: PushObject, mesh: trimesh.Trimesh | None, photos: list[Photo], note: str, queries: int, seed: int
) -> list[Question]:
    """Write the questions about an object. Its name is left out, since that is only the name of a folder.

    Args:
        obj: The object.
        mesh: Its mesh, for the drawing. Without one, the drawing shows the footprint.
        photos: Photos of the real object.
        note: What the user knows about it, such as "steel head, wooden handle". It may be empty.
        queries: The number of questions for each photo.
        seed: Another seed asks afresh, past the cache.
    """
    figure, axes = object_from_above(obj, mesh, (8.0, 8.0))
    axes.set_title("The object from above")
    axes.locator_params(nbins=14, steps=[1, 2, 5, 10])
    left, bottom = centimetres(obj.footprint).min(axis=0)
    right, top = centimetres(obj.footprint).max(axis=0)
    x, y, _ = centimetres(obj.centroid)
    prompt = _PROMPT.format(
        left=left,
        right=right,
        bottom=bottom,
        top=top,
        height=100 * obj.height,
        grams=1000 * obj.mass,
        x=x,
        y=y,
        note=f"\nIts owner says: {note.strip()}\n" if note.strip() else "",
    )
    drawing = to_png(figure)
    return [Question(photo, drawing, prompt, repeat, seed) for photo in photos for repeat in range(queries)]


def judge(reply: Reply, obj: PushObject) -> tuple[Belief | Fault, str]:
    """Validate a reply. Returns the belief that it states or the reason to drop it, and the model's explanation."""
    if reply.fault:
        return reply.fault, reply.text
    # An open model is not held to the schema, and may put words or a code fence around its JSON.
    json = reply.text[reply.text.find("{") : reply.text.rfind("}") + 1]
    try:
        estimate = ComAnswer.model_validate_json(json)
    except ValidationError:
        return "malformed", reply.text
    mean = estimate.x_cm / 100, estimate.y_cm / 100
    sigma = estimate.sigma_x_cm / 100, estimate.sigma_y_cm / 100
    hull = shapely.Polygon(obj.footprint).convex_hull  # a horseshoe balances between its arms
    if min(sigma) <= 0:
        return "sigma of zero", estimate.explanation
    if max(sigma) > 2 * shapely.minimum_bounding_radius(hull):
        return "sigma too large", estimate.explanation
    if not hull.intersects(shapely.Point(mean)):
        return "outside the object", estimate.explanation
    return Belief(mean, sigma), estimate.explanation


GRACE_SECONDS = 15
"""How long Ctrl-C waits for replies in flight, which are already paid for [s]."""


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
        """Ask every question that is not cached, once the provider is prepared.

        `on_reply` is called with the number of replies so far, and `notify` with a message for the user.
        """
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
    """Get a reply to every question, and print the number of requests and tokens that this takes."""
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
