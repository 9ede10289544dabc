"""Measure the vision prior on rendered objects whose centre of mass is known."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import numpy as np
import tyro

from benchmarks.rendered_objects import draw_object, photograph
from phys2real.commands.main import execute
from phys2real.commands.output import print_json
from phys2real.commands.prior import MAX_PHOTOS, ProviderOptions
from phys2real.core.belief import Belief
from phys2real.core.errors import InputError, Phys2RealError
from phys2real.core.files import new_folder, write_json
from phys2real.core.photos import read_photo
from phys2real.core.reports import wilson
from phys2real.core.terminal import Progress
from phys2real.estimation.prior import shape_prior
from phys2real.estimation.vision.pooling import VisionPrior
from phys2real.estimation.vision.queries import Question, ask, write_questions
from phys2real.evaluation.statistics import Z_90
from phys2real.objects.folder import load_mesh
from phys2real.objects.importing.pipeline import import_mesh
from phys2real.objects.model import PushObject


class Sample(NamedTuple):
    """An imported object, its true centre of mass (2,) in its own frame, and the questions about it."""

    obj: PushObject
    com: np.ndarray
    questions: list[Question]


@dataclass(frozen=True, kw_only=True)
class Benchmark(ProviderOptions):
    """Render objects of two materials, ask for their priors, and report error and coverage."""

    out: Path
    """A new folder for the objects, their photos and results.json."""
    objects: int = 12
    """How many objects to render."""
    photos: int = 3
    """How many photos to render of each object."""
    json: bool = False
    """Print one JSON object in place of the summary."""

    def run(self, stdout: TextIO) -> None:
        if not (1 <= self.objects <= 200 and 1 <= self.photos <= MAX_PHOTOS):
            raise InputError(f"--objects must be from 1 to 200, and --photos from 1 to {MAX_PHOTOS}.")
        self.check()
        provider = self.open_provider()
        with new_folder(self.out) as out:
            samples = []
            with Progress() as progress:
                for number in range(self.objects):
                    progress.show("rendering", number, self.objects)
                    samples.append(self._render(number, out / f"object-{number + 1}"))
            batch = ask(provider, [question for sample in samples for question in sample.questions])

            vision = []
            uniform_density = []
            for obj, com, questions in samples:
                try:
                    prior = VisionPrior(obj, {question: batch.replies[question] for question in questions}).belief
                except Phys2RealError:
                    continue  # counted as an object without a prior
                vision.append((com, prior))
                uniform_density.append((com, shape_prior(obj)))
            if not vision:
                raise Phys2RealError(f"{provider.model} gave a prior for none of the objects. Try another --model.")
            results = {
                "model": provider.model,
                "objects": self.objects,
                "with_prior": len(vision),
                "vision": _score(vision),
                "uniform_density": _score(uniform_density),
            }
            write_json(out / "results.json", results)

        if self.json:
            return print_json(stdout, results)
        print(f"{provider.model} gave a prior for {len(vision)} of {self.objects} rendered objects.", file=stdout)
        for name in ("vision", "uniform_density"):
            print(f"{name.replace('_', ' ')}: {_describe(results[name], len(vision))}", file=stdout)

    def _render(self, number: int, folder: Path) -> Sample:
        random = np.random.default_rng([self.seed, number])
        rendered = draw_object(number, random)
        folder.mkdir()
        rendered.mesh.export(folder / "parts.ply")
        obj = import_mesh(folder / "parts.ply", folder, rendered.name, rendered.mass, units="m", up="z").obj
        assert obj.source is not None
        paths = [folder / f"photo-{index + 1}.jpg" for index in range(self.photos)]
        for path in paths:
            photograph(rendered, random).save(path, quality=92)
        photos = [read_photo(path) for path in paths]
        questions = write_questions(obj, load_mesh(folder), photos, "", self.queries, self.seed)
        com = np.array(obj.source.transform) @ (*rendered.com, 1.0)
        return Sample(obj, com[:2], questions)


def _score(rows: list[tuple[np.ndarray, Belief]]) -> dict[str, Any]:
    """The errors [m] of beliefs against true centres of mass, and how often their 90% intervals cover x and y."""
    errors = np.array([belief.mean - com for com, belief in rows])
    sigmas = np.array([belief.sigma for _, belief in rows])
    covered = (np.abs(errors) <= Z_90 * sigmas).sum(axis=0).tolist()
    return {
        "errors": errors.tolist(),
        "rms_error": float(np.sqrt((errors**2).sum(axis=1).mean())),
        "covered": covered,
        "coverage_intervals": [wilson(count, len(rows)) for count in covered],
    }


def _describe(score: Any, count: int) -> str:
    x, y = (
        f"{covered}/{count} ({low:.0%} to {high:.0%})"
        for covered, (low, high) in zip(score["covered"], score["coverage_intervals"], strict=True)
    )
    return f"error {100 * score['rms_error']:.1f} cm RMS; the 90% interval covers x in {x}, y in {y}"


def cli(arguments: list[str], program: str) -> int:
    config = (tyro.conf.FlagCreatePairsOff, tyro.conf.DisallowNone)
    return execute(lambda: tyro.cli(Benchmark, args=arguments, prog=program, config=config))
