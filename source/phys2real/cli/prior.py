"""`phys2real prior`."""

import itertools
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, TextIO

import tyro

from phys2real.api.options import require_seed
from phys2real.cli.output import print_json
from phys2real.errors import InputError, Phys2RealError
from phys2real.files import require_new_file, write_json, write_whole
from phys2real.objects.model import find_object, load_object
from phys2real.terminal import Progress, note

if TYPE_CHECKING:
    from phys2real.estimation.vision.question import Provider, Question
    from phys2real.estimation.vision.survey import Survey

DEFAULT_MODELS = {"anthropic": "claude-opus-5-6", "local": "Qwen/Qwen3-VL-8B-Instruct"}
_MODEL_HELP = "A model id; if local, a Hub name or a folder. (default: {anthropic}, or {local})".format(
    **DEFAULT_MODELS
)
MAX_PHOTOS, MAX_QUERIES, MAX_NOTE = 50, 50, 4000


@dataclass(frozen=True, kw_only=True)
class Asking:
    """Whom to ask, and how."""

    provider: Literal["anthropic", "local"] = "anthropic"
    """Anthropic's API, with the key in ANTHROPIC_API_KEY, or an open model on this machine."""
    model: Annotated[str | None, tyro.conf.arg(help=_MODEL_HELP, help_behavior_hint="")] = None
    queries: int = 5
    """For each photo."""
    concurrency: int = 5
    """Requests to the API at a time."""
    timeout: float = 180.0
    """Seconds that one request to the API may take, with its retries."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """Where a local model runs."""
    seed: int = 0
    """Another seed asks afresh, and does not use the cached replies."""

    def open_provider(self) -> "Provider":
        require_seed(self.seed)
        if not (1 <= self.queries <= MAX_QUERIES and 1 <= self.concurrency <= MAX_QUERIES):
            raise InputError(f"--queries and --concurrency must be from 1 to {MAX_QUERIES}.")
        if not 0 < self.timeout <= 3600:
            raise InputError("--timeout must be above 0 and at most 3600 seconds.")
        model = self.model or DEFAULT_MODELS[self.provider]
        if self.provider == "anthropic":
            from phys2real.estimation.vision.claude import Claude

            return Claude(model, self.concurrency, self.timeout)
        from phys2real.engines.opening import choose_device
        from phys2real.estimation.vision.local import LocalModel

        return LocalModel(model, choose_device(self.device))


def ask(provider: "Provider", questions: Sequence["Question"]) -> "Survey":
    """Get a reply to every question, and say what that costs."""
    from phys2real.estimation.vision.survey import Survey

    survey = Survey(provider, questions)
    if survey.to_ask:
        provider.prepare()
    note(f"Making {len(survey.to_ask)} requests to {provider.model}; {len(survey.replies)} replies are cached.")
    try:
        with Progress(brief=True) as progress:
            progress.show("replies", len(survey.replies), len(questions))
            survey.run(lambda done: progress.show("replies", done, len(questions)), note)
    except KeyboardInterrupt:
        raise Phys2RealError(
            f"Stopped. The same command carries on from {len(survey.replies)} cached replies."
        ) from None
    finally:
        if any(survey.tokens()):
            note("Used {:,} input and {:,} output tokens.".format(*survey.tokens()))
    return survey


@dataclass(frozen=True)
class Prior(Asking):
    """Ask a vision-language model where the centre of mass is, and write a prior file."""

    object: Annotated[str, tyro.conf.Positional, tyro.conf.arg(metavar="OBJECT")]
    """An object folder, or a built-in object: tblock or hammer."""
    photos: Annotated[
        tuple[Path, ...], tyro.conf.Positional, tyro.conf.arg(metavar="PHOTO...", help_behavior_hint="(required)")
    ]
    """JPEG, PNG, WebP or HEIC photos of it, from any side. Five are enough."""
    out: Annotated[Path, tyro.conf.arg(metavar="FILE")]
    """A new JSON file. A picture is written beside it."""
    note: str = ""
    """What you know of the object, such as "steel head, wooden handle"."""
    json: bool = False
    """Print one JSON object in place of the summary."""

    def run(self, stdout: TextIO) -> None:
        folder = find_object(self.object)
        obj = load_object(folder)
        if not 1 <= len(self.photos) <= MAX_PHOTOS:
            raise InputError(f"Give 1 to {MAX_PHOTOS} photos after OBJECT, not {len(self.photos)}.")
        if len(self.note) > MAX_NOTE:
            raise InputError(f"--note may have at most {MAX_NOTE:,} characters. Shorten it.")
        require_new_file(self.out)

        from phys2real.estimation.vision.pooling import VisionPrior
        from phys2real.estimation.vision.question import write_questions
        from phys2real.objects.folder import load_mesh
        from phys2real.photos import read_photo

        photos = list({photo.jpeg: photo for photo in map(read_photo, self.photos)}.values())
        if repeated := len(self.photos) - len(photos):
            note(f"Leaving out {repeated} repeated photo(s).")
        provider, mesh = self.open_provider(), load_mesh(folder)
        survey = ask(provider, write_questions(obj, mesh, photos, self.note, self.queries, self.seed))
        prior = VisionPrior(obj, survey.replies)

        require_new_file(self.out)  # again, as minutes have passed
        self.out.parent.mkdir(parents=True, exist_ok=True)
        names = (f"{self.out.stem}{f'-{number}' if number > 1 else ''}.png" for number in itertools.count(1))
        picture = next(
            path for path in map(self.out.with_name, names) if path != self.out and not os.path.lexists(path)
        )
        write_whole(picture, prior.picture(mesh))
        origin = {"object": obj.name, "provider": self.provider, "model": provider.model, "note": self.note}
        summary = {**asdict(prior.belief), **origin, "kept": len(prior.kept), "dropped": dict(prior.dropped)}
        write_json(self.out, {**summary, "seed": self.seed, "answers": [answer.to_json() for answer in prior.answers]})

        warnings = list(prior.warnings())
        if self.json:
            cost = {
                "requests": len(survey.to_ask),
                **dict(zip(("input_tokens", "output_tokens"), survey.tokens(), strict=True)),
            }
            print_json(
                stdout, {**summary, **cost, "warnings": warnings, "prior": str(self.out), "picture": str(picture)}
            )
        else:
            lines = [f"Centre of mass: {prior.belief}", prior.tally, *(f"Warning: {text}" for text in warnings)]
            print(*lines, f"Prior: {self.out}", f"Picture: {picture}", sep="\n", file=stdout)
