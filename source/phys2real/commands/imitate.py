"""`phys2real imitate`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, TextIO

import tyro

from phys2real.commands.output import print_json


@dataclass(frozen=True)
class Imitate:
    """Learn the method `diffusion` for one object from demonstrations, into a copy of a run."""

    logs: Annotated[tuple[Path, ...], tyro.conf.Positional, tyro.conf.arg(metavar="LOG...")]
    """Push logs in which the object is brought to a goal, or folders from `eval --record` or `deploy`."""
    out: Annotated[Path, tyro.conf.arg(metavar="RUN")]
    """A new folder for the run."""
    base: Annotated[str, tyro.conf.arg(name="run", metavar="RUN")] = "any"
    """The run to copy. It gives the task, and the other methods to compare with."""
    object: Annotated[str | None, tyro.conf.arg(metavar="OBJECT")] = None
    """For a run that takes any object: the one in the logs."""
    method: str = "diffusion"
    """Or a method of your own that has a `learner`."""
    steps: int | None = None
    """Gradient steps. If left out: 10,000, which take about 6 minutes."""
    seed: int = 0
    """Decides the weights and the batches."""
    pusher_radius: Annotated[float | None, tyro.conf.arg(metavar="M")] = None
    """In metres, to check that the logs are of this object. If left out: their deployment's, or else the run's."""
    json: bool = False
    """Print one JSON object in place of the summary."""

    def run(self, stdout: TextIO) -> None:
        from phys2real.commands.imitating import STEPS, imitate

        steps = STEPS if self.steps is None else self.steps
        imitated = imitate(
            self.logs,
            out=self.out,
            run=self.base,
            object=self.object,
            method=self.method,
            steps=steps,
            seed=self.seed,
            pusher_radius=self.pusher_radius,
        )
        if self.json:
            print_json(stdout, imitated.to_json())
            return
        imitation = imitated.imitation
        print(
            f"Learned {self.method} for {imitation.object} from {imitation.demonstrations} demonstrations.", file=stdout
        )
        print(f"Run: {imitated.folder}", file=stdout)
