"""`phys2real prior`."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, TextIO

import tyro

from phys2real.commands.options import require_seed
from phys2real.commands.output import print_json
from phys2real.core.errors import InputError
from phys2real.core.files import require_new_file, write_json, write_whole
from phys2real.core.terminal import note
from phys2real.estimation.vision import CONCURRENCY, DEFAULT_MODELS, QUERIES, TIMEOUT
from phys2real.objects.model import find_object, load_object

if TYPE_CHECKING:
    from phys2real.estimation.vision.queries import Provider

_MODEL_HELP = "A model id; if local, a Hub name or a folder. (default: {anthropic}, or {local})".format(
    **DEFAULT_MODELS
)
MAX_PHOTOS = 50
MAX_QUERIES = 50
MAX_NOTE_CHARACTERS = 4000


@dataclass(frozen=True, kw_only=True)
class ProviderOptions:
    """The options that choose a vision-language model, and how it is asked."""

    provider: Literal["anthropic", "local"] = "anthropic"
    """Anthropic's API, with the key in ANTHROPIC_API_KEY, or an open model on this machine."""
    model: Annotated[str | None, tyro.conf.arg(help=_MODEL_HELP, help_behavior_hint="")] = None
    queries: int = QUERIES
    """How many times to ask about each photo."""
    concurrency: int = CONCURRENCY
    """Requests to the API at a time."""
    timeout: float = TIMEOUT
    """Seconds that one request to the API may take, with its retries."""
    max_tokens: int | None = None
    """The limit on one reply, thinking included. If left out: 8,000 for the API, and 768 for a local model."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """Where a local model runs."""
    seed: int = 0
    """Another seed asks afresh, and does not use the cached replies."""

    def open_provider(self) -> "Provider":
        """Check the options, and make the provider that they choose."""
        require_seed(self.seed)
        if not (1 <= self.queries <= MAX_QUERIES and 1 <= self.concurrency <= MAX_QUERIES):
            raise InputError(f"--queries and --concurrency must be from 1 to {MAX_QUERIES}.")
        if not 0 < self.timeout <= 3600:
            raise InputError("--timeout must be above 0 and at most 3600 seconds.")
        if self.max_tokens is not None and not 16 <= self.max_tokens <= 128_000:
            raise InputError("--max-tokens must be from 16 to 128,000.")
        model = self.model or DEFAULT_MODELS[self.provider]
        if self.provider == "anthropic":
            from phys2real.estimation.vision.claude import Claude

            return Claude(model, self.concurrency, self.timeout, self.max_tokens)
        from phys2real.estimation.vision.local import LocalModel
        from phys2real.sim.devices import choose_device

        return LocalModel(model, choose_device(self.device), self.max_tokens)


def _free_picture_path(prior_file: Path) -> Path:
    """The first of NAME.png, NAME-2.png and so on that is free beside the prior file."""
    path = prior_file.with_name(f"{prior_file.stem}.png")
    number = 1
    while path == prior_file or os.path.lexists(path):
        number += 1
        path = prior_file.with_name(f"{prior_file.stem}-{number}.png")
    return path


@dataclass(frozen=True)
class Prior:
    """Ask a vision-language model where the centre of mass is, and write a prior file."""

    object: Annotated[str, tyro.conf.Positional, tyro.conf.arg(metavar="OBJECT")]
    """An object folder, or a built-in object: tblock or hammer."""
    photos: Annotated[tuple[Path, ...], tyro.conf.Positional, tyro.conf.arg(metavar="PHOTO...")]
    """JPEG, PNG, WebP or HEIC photos of it, from any side. Five are enough."""
    out: Annotated[Path, tyro.conf.arg(metavar="FILE")]
    """A new JSON file. A picture is written beside it."""
    note: str = ""
    """What you know of the object, such as "steel head, wooden handle"."""
    json: bool = False
    """Print one JSON object in place of the summary."""
    asking: Annotated[ProviderOptions, tyro.conf.arg(name="")] = field(default_factory=ProviderOptions)

    def run(self, stdout: TextIO) -> None:
        folder = find_object(self.object)
        obj = load_object(folder)
        if not 1 <= len(self.photos) <= MAX_PHOTOS:
            raise InputError(f"Give 1 to {MAX_PHOTOS} photos after OBJECT, not {len(self.photos)}.")
        if len(self.note) > MAX_NOTE_CHARACTERS:
            raise InputError(f"--note may have at most {MAX_NOTE_CHARACTERS:,} characters. Shorten it.")
        require_new_file(self.out)

        from phys2real.core.photos import read_photo
        from phys2real.estimation.vision.pooling import VisionPrior
        from phys2real.estimation.vision.queries import ask, write_questions
        from phys2real.objects.folder import load_mesh

        by_content = {photo.jpeg: photo for photo in map(read_photo, self.photos)}
        photos = list(by_content.values())
        if repeated := len(self.photos) - len(photos):
            note(f"Leaving out {repeated} repeated photo(s).")
        provider = self.asking.open_provider()
        mesh = load_mesh(folder)
        batch = ask(provider, write_questions(obj, mesh, photos, self.note, self.asking.queries, self.asking.seed))
        prior = VisionPrior(obj, batch.replies)

        require_new_file(self.out)  # again, as minutes have passed
        self.out.parent.mkdir(parents=True, exist_ok=True)
        picture = _free_picture_path(self.out)
        write_whole(picture, prior.picture(mesh))
        content = prior.to_json(
            {"provider": self.asking.provider, "model": provider.model, "note": self.note}, self.asking.seed
        )
        write_json(self.out, content)
        summary = {key: value for key, value in content.items() if key not in ("seed", "answers")}

        warnings = list(prior.warnings())
        if self.json:
            cost = {
                "requests": len(batch.to_ask),
                "input_tokens": batch.input_tokens,
                "output_tokens": batch.output_tokens,
            }
            paths = {"prior": str(self.out), "picture": str(picture)}
            print_json(stdout, {**summary, **cost, "warnings": warnings, **paths})
        else:
            lines = [f"Centre of mass: {prior.belief}", prior.tally, *(f"Warning: {text}" for text in warnings)]
            print(*lines, f"Prior: {self.out}", f"Picture: {picture}", sep="\n", file=stdout)
