"""The JSON records of a run (`run.json`, `curves.json`) and of an evaluation's kept trials (`replays.json`)."""

import itertools
import shlex
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import ConfigDict, Field, NonNegativeFloat, PositiveFloat, PositiveInt

from phys2real.core.files import Record
from phys2real.core.migrations import run_info_from_format_1
from phys2real.geometry.arrays import Point
from phys2real.objects.pusher import Pusher
from phys2real.task.file import TaskFile, task_mistakes, task_warnings
from phys2real.task.objects import PoseOrPosition
from phys2real.task.scene import GoalYaw
from phys2real.task.settings import Pace, TaskSettings
from phys2real.task.surroundings import Obstacles, TablePolygon

type Engine = Literal["planar", "isaaclab"]
type TrialEngine = Literal["planar", "mujoco", "isaaclab"]
"""The engines on which trials run. Training uses only the first and the last."""
type Learner = Literal["teacher", "students", "dr"]
"""What a phase trains: the CoM-conditioned policy, the adaptation ensemble, or the domain randomisation baseline."""
type Graph = Annotated[str, Field(pattern=r"^[a-z0-9-]+$")]
"""The name of an ONNX file in a run: one of `GRAPH_OF`, its `among_obstacles` variant, or a method's own."""
type PhaseName = Annotated[str, Field(pattern=r"^[a-z0-9-]+$")]
type FolderName = Annotated[str, Field(pattern=r"^\w[\w.-]*$")]

LEARNERS: tuple[Learner, ...] = ("teacher", "students", "dr")
GRAPH_OF: dict[Learner, Graph] = {"teacher": "policy", "students": "estimator", "dr": "dr"}


def among_obstacles(name: str) -> str:
    """Return the name of a phase's or a graph's variant that is trained among obstacles."""
    return f"{name}-obstacles"


class Network(Record):
    """The architecture of an actor."""

    hidden_layers: tuple[PositiveInt, ...] = (128, 128)
    activation: str = "relu"
    """The activation, as rsl-rl names it."""
    clip_actions: PositiveFloat | None = None
    """The bound on each component of an action, if the library that trained the actor clips them."""


class Phase(Record):
    """One learner's training on one engine."""

    name: PhaseName
    learner: Learner
    engine: Engine
    iterations: PositiveInt
    num_envs: PositiveInt
    rollout_steps: PositiveInt | None = None
    """The steps of each environment in one iteration. None means the learner's default."""
    learning_rate: PositiveFloat | None = None
    """The initial learning rate. None means the learner's default."""
    network: Network = Network()
    """The actor that is trained; for the adaptation ensemble, the frozen teacher."""
    com_noise: NonNegativeFloat = 0.0
    """The standard deviation of the noise on the centre of mass (CoM) that the teacher is given [m]."""
    starts_from: tuple[PhaseName, ...] = ()
    """Checkpoints whose weights are loaded first, in order."""
    has_obstacles: bool = False
    """Whether the phase trains among obstacles. Its weights then go into a separate graph."""
    rsl_rl: dict[str, Any]
    """A record of the learner's settings. It names classes to import, so it is never read back."""

    @property
    def graph(self) -> Graph:
        """The graph that the phase's weights go into, if it is its learner's last phase."""
        return among_obstacles(GRAPH_OF[self.learner]) if self.has_obstacles else GRAPH_OF[self.learner]

    def task(self, settings: TaskSettings) -> TaskSettings:
        """Return the task that the phase trains on, in a run with these `settings`."""
        return settings.as_trained.with_obstacle_terms() if self.has_obstacles else settings.as_trained


class Imitation(Record):
    """How a method's own graph was learned from demonstrations."""

    object: str
    outline: str
    """A digest of the object's outline."""
    demonstrations: PositiveInt
    steps: PositiveInt
    seed: int


class RunInfo(Record):
    """The content of `run.json`."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    FORMAT_VERSION: ClassVar[int] = 2

    object: str
    """What the run was trained on: an object's name, several joined by `+`, or `any` for generated shapes."""
    objects: tuple[FolderName, ...] | None = None
    """The folders in `objects/`. It is empty for generated shapes, and None for a run of one object."""
    outline: str | None = None
    """A digest of the outline, for a run of one object. Format 1 has none."""
    seed: int
    task: TaskFile = Field(validation_alias="settings", serialization_alias="settings")
    """The task that was trained, with the trials and the surroundings that are the run's defaults for testing it."""
    phases: tuple[Phase, ...] = Field(min_length=1)
    options: dict[str, str]
    """The options of `train` that were given and that decide what is trained."""
    exported_from: tuple[str, ...] = ()
    """The names of the log folders, if `export` made the run."""
    versions: dict[str, str]
    graphs: dict[Graph, str] = Field(default_factory=dict)
    """The SHA-256 of each ONNX file. It is empty until training has finished."""
    graphs_take_scene: bool = False
    """Whether the graphs can be given another pusher and workspace. Those of format 1 hold their own."""
    imitations: dict[Graph, Imitation] = Field(default_factory=dict)
    """The graphs that `imitate` added. Each is for one object."""

    @classmethod
    def migrated(cls, content: dict[str, Any], version: int) -> dict[str, Any]:
        return run_info_from_format_1(content) if version == 1 else content

    def plausibility_warnings(self) -> Iterator[str]:
        for problem in (*task_mistakes(self.task), *task_warnings(self.task)):
            yield f"{problem}. If you edited the file, restore it."

    @property
    def settings(self) -> TaskSettings:
        return self.task.settings

    @property
    def takes_any_object(self) -> bool:
        return self.objects is not None

    @property
    def learners(self) -> list[Learner]:
        """The learners that the run has. A run from `export` may lack some."""
        return [learner for learner in LEARNERS if any(phase.learner == learner for phase in self.phases)]

    @property
    def command(self) -> str:
        """The command that makes this run."""
        if self.exported_from:
            return shlex.join(["phys2real", "export", *self.exported_from])
        return shlex.join(
            ["phys2real", "train", *(self.objects or [self.object]), *itertools.chain(*self.options.items())]
        )


class Curves(Record):
    """The content of `curves.json`."""

    success: dict[PhaseName, list[tuple[int, float]]]
    """For each phase, pairs of an iteration and the success rate of the episodes that ended in it."""


REPLAYS_FILE = "replays.json"
LOGS_FOLDER = "logs"


class ListedTrial(Record):
    """One trial that `view` can replay. The path `log` is relative to the evaluation's folder."""

    title: str
    log: str
    cause: str | None
    """Why it failed, or None for a success."""
    is_compared: bool
    """Whether this is the trial of the first object and scenario that is kept for every method, to compare them."""
    obstacles: Obstacles = ()
    culprit: str | None = None
    """With several objects: the one that the `cause` concerns."""
    true_coms: tuple[Point, ...] = ()
    """With several objects: each one's centre of mass, in its own frame [m]."""


class ReplayedObject(Record):
    """One of several objects in a group of trials. It has a goal, a region or neither, as in the task file."""

    name: str
    """What the logs call it."""
    object: str
    """The folder of a copy of it."""
    goal: PoseOrPosition | None = None
    region: tuple[Point, ...] | None = None


class TrialGroup(Record):
    """Trials that share their objects and a pusher."""

    object: str
    """The folder of a copy of the object, or of the first of several."""
    pusher: Pusher
    goal_yaw: GoalYaw
    trials: tuple[ListedTrial, ...]
    table: TablePolygon = ()
    objects: tuple[ReplayedObject, ...] = ()
    """Every object, if the trials arrange the `[[objects]]` of a task."""
    pace: Pace | None = None
    """Format 1 does not record it."""


class ReplayList(Record):
    """The content of `replays.json`."""

    FORMAT_VERSION: ClassVar[int] = 2

    groups: tuple[TrialGroup, ...]
