"""`phys2real prior`."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal, TextIO

from phys2real.commands.config import (
    CommandConfig,
    json_option,
    object_argument,
)
from phys2real.commands.output import print_json
from phys2real.core.errors import InputError
from phys2real.core.files import require_new_file, write_json, write_whole
from phys2real.core.options import (
    DeviceRequest,
    Options,
    device_option,
    option,
    seed_option,
)
from phys2real.core.terminal import note
from phys2real.estimation.vision import CONCURRENCY, DEFAULT_MODELS, QUERIES, TIMEOUT
from phys2real.objects.model import find_object, load_object

if TYPE_CHECKING:
    from phys2real.estimation.vision.queries import Provider

MAX_PHOTOS = 50
MAX_NOTE_CHARACTERS = 4000
MAX_TIMEOUT = 3600


@dataclass(frozen=True, kw_only=True)
class ProviderOptions(Options):
    """The options that choose a vision-language model, and how it is queried."""

    provider: Literal["anthropic", "local"] = option(
        "Anthropic's API, with the key in ANTHROPIC_API_KEY, or an open model on this machine.", "anthropic"
    )
    model: str | None = option(
        "A model id for the API; or for a local model, a name on the Hugging Face Hub or a folder. "
        f"Default: {DEFAULT_MODELS['anthropic']}, or {DEFAULT_MODELS['local']}.",
        None,
    )
    queries: int = option("Number of queries for each photo.", QUERIES, within=(1, 50))
    concurrency: int = option("Number of simultaneous requests to the API.", CONCURRENCY, within=(1, 50))
    timeout: float = option("Time limit for one request to the API, including its retries [s].", TIMEOUT)
    max_tokens: int | None = option(
        "Token limit for one reply, including thinking. Default: 8,000 for the API, 768 for a local model.",
        None,
        within=(16, 128_000),
    )
    device: DeviceRequest = device_option("Where a local model runs.")
    seed: int = seed_option("Replies are cached for each seed, so another seed queries the model again.")

    def check(self) -> None:
        super().check()
        if not 0 < self.timeout <= MAX_TIMEOUT:
            raise InputError(f"--timeout must be above 0 and at most {MAX_TIMEOUT} seconds.")

    def open_provider(self) -> "Provider":
        """Make the provider that the options choose."""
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


@dataclass(frozen=True, kw_only=True)
class PriorConfig(ProviderOptions, CommandConfig):
    """Ask a vision-language model where an object's centre of mass is, and write a prior file."""

    LISTED_FIRST = ("note", "json")

    object: str = object_argument()
    photos: tuple[Path, ...] = option(
        "JPEG, PNG, WebP or HEIC photos of the object, from any side. Five are enough.",
        metavar="PHOTO...",
        positional=True,
    )
    out: Path = option("A new JSON file. A picture is written beside it.", metavar="FILE")
    note: str = option('What you know of the object, such as "steel head, wooden handle".', "", metavar="TEXT")
    json: bool = json_option()

    def check(self) -> None:
        super().check()
        if not 1 <= len(self.photos) <= MAX_PHOTOS:
            raise InputError(f"Give 1 to {MAX_PHOTOS} photos after OBJECT, not {len(self.photos)}.")
        if len(self.note) > MAX_NOTE_CHARACTERS:
            raise InputError(f"--note may have at most {MAX_NOTE_CHARACTERS:,} characters. Shorten it.")

    def main(self, stdout: TextIO) -> None:
        folder = find_object(self.object)
        obj = load_object(folder)
        require_new_file(self.out)

        from phys2real.core.photos import read_photo
        from phys2real.estimation.vision.pooling import VisionPrior
        from phys2real.estimation.vision.queries import ask, write_questions
        from phys2real.objects.folder import load_mesh

        by_content = {photo.jpeg: photo for photo in map(read_photo, self.photos)}
        photos = list(by_content.values())
        if repeated := len(self.photos) - len(photos):
            note(f"Leaving out {repeated} repeated photo(s).")
        provider = self.open_provider()
        mesh = load_mesh(folder)
        batch = ask(provider, write_questions(obj, mesh, photos, self.note, self.queries, self.seed))
        prior = VisionPrior(obj, batch.replies)

        require_new_file(self.out)  # again, as minutes have passed
        self.out.parent.mkdir(parents=True, exist_ok=True)
        picture = _free_picture_path(self.out)
        write_whole(picture, prior.picture(mesh))
        content = prior.to_json({"provider": self.provider, "model": provider.model, "note": self.note}, self.seed)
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
