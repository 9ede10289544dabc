"""The run folder: what `train` writes and everything else reads. All paths in it are relative."""

import hashlib
import itertools
import shlex
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, PositiveInt

from phys2real.errors import InputError
from phys2real.files import Record, read_record, write_record
from phys2real.objects.model import OBJECT_FILE, PushObject
from phys2real.task.settings import TaskSettings

SHIPPED_RUNS = Path(__file__).parents[1] / "shipped_runs"
RUN_FILE = "run.json"
CURVES_FILE = "curves.json"
OBJECT_FOLDER = "object"
PARENT_FOLDER = "parent"
"""In a run that was fine-tuned in a twin: as much of the old run as it takes to compare the two."""
_REMEDY = "Restore the run from a copy, or train it again."

type Engine = Literal["planar", "isaaclab"]
type Learner = Literal["teacher", "students", "dr"]
type Graph = Literal["policy", "dr", "estimator"]
type PhaseName = Annotated[str, Field(pattern=r"^[a-z0-9-]+$")]


class Phase(Record):
    name: PhaseName
    learner: Learner
    engine: Engine
    iterations: PositiveInt
    num_envs: PositiveInt
    com_noise: NonNegativeFloat = 0.0
    starts_from: tuple[PhaseName, ...] = ()
    """Checkpoints whose weights are loaded first, in order."""
    rsl_rl: dict[str, Any]
    """A record of the learner's settings. It names classes to import, so it is never read back."""


class RunInfo(Record):
    object: str
    seed: int
    settings: TaskSettings
    phases: tuple[Phase, ...] = Field(min_length=1)
    options: dict[str, str]
    """The options of `train` that were given and that decide what is trained."""
    versions: dict[str, str]
    graphs: dict[Graph, str] = Field(default_factory=dict)
    """SHA-256 of each ONNX file. Empty until training has finished."""

    @property
    def command(self) -> str:
        """The command that makes this run."""
        return shlex.join(["phys2real", "train", self.object, *itertools.chain(*self.options.items())])


class Curves(Record):
    success: dict[PhaseName, list[tuple[int, float]]]
    """For each phase: iteration, and the share of the training episodes ending in it that succeeded."""


@dataclass(frozen=True)
class Run:
    folder: Path
    info: RunInfo
    obj: PushObject

    @classmethod
    def open(cls, name_or_folder: str | Path, *, finished: bool = True) -> "Run":
        """The run in this folder, or else the shipped one of this name."""
        shipped = {path.parent.name: path.parent for path in sorted(SHIPPED_RUNS.glob(f"*/{RUN_FILE}"))}
        folder = Path(name_or_folder)
        if not (folder / RUN_FILE).exists():
            if str(name_or_folder) not in shipped:
                raise InputError(
                    f"{str(name_or_folder)!r} is not a run. Give a folder from `train`, which holds {RUN_FILE}, "
                    f"or one of: {', '.join(shipped)}."
                )
            folder = shipped[str(name_or_folder)]
        info = read_record(folder / RUN_FILE, RunInfo, _REMEDY)
        run = cls(folder, info, read_record(folder / OBJECT_FOLDER / OBJECT_FILE, PushObject, _REMEDY))
        if finished and not info.graphs:
            raise InputError(
                f"{folder} has not finished training. Run its train command again, or train with --resume."
            )
        return run

    @property
    def settings(self) -> TaskSettings:
        return self.info.settings

    @property
    def object_folder(self) -> Path:
        return self.folder / OBJECT_FOLDER

    def with_settings(self, **changes: Any) -> "Run":
        """The same policy in another world. Nothing is checked, since that world may be one it cannot be trained in."""
        settings = self.settings.model_copy(update=changes)
        return replace(self, info=self.info.model_copy(update={"settings": settings}))

    def checkpoint(self, phase_name: str) -> Path:
        return self.folder / "checkpoints" / f"{phase_name}.pt"

    def final_checkpoint(self, learner: Learner) -> Path:
        names = [phase.name for phase in self.info.phases if phase.learner == learner]
        if not names:
            raise InputError(f"{self.folder / RUN_FILE} lists no {learner} phase. {_REMEDY}")
        return self.checkpoint(names[-1])

    def graph_path(self, name: Graph) -> Path:
        return self.folder / f"{name}.onnx"

    def read_graph(self, name: Graph) -> bytes:
        """The ONNX file, checked: a graph with one wrong weight would still load, and would move the arm."""
        path = self.graph_path(name)
        if not path.is_file() or hashlib.sha256(graph := path.read_bytes()).hexdigest() != self.info.graphs.get(name):
            raise InputError(f"{path} is missing or damaged. {_REMEDY}")
        return graph

    def read_curves(self) -> Curves:
        return read_record(self.folder / CURVES_FILE, Curves, _REMEDY)

    def write_info(self) -> None:
        write_record(self.folder / RUN_FILE, self.info)
