"""Where objects start and end. Metres and radians, in the robot's base frame.

Everything that defines the task besides the object. Metres, radians and seconds; no torch.
"""

import math
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, NonNegativeFloat, PositiveFloat, field_validator, model_validator

from phys2real.core.files import Record
from phys2real.geometry.arrays import Point, Vector3
from phys2real.geometry.poses import NO_OFFSET, Offset, Pose
from phys2real.objects.feet import Feet
from phys2real.objects.pusher import Pusher
from phys2real.objects.shapes import SIZES
from phys2real.task.presets import (
    DEFAULT_FEATURE_SET,
    DEFAULT_REWARDS,
    GENERAL_REWARDS,
    OBSTACLE_OBSERVATIONS,
    OBSTACLE_REWARDS,
    Observations,
    RewardWeights,
)
from phys2real.task.scene import GoalYaw
from phys2real.task.surroundings import Obstacles, TablePolygon
from phys2real.task.twin import LearnedCorrection
from phys2real.task.workspace import FARTHEST_REACH, Workspace


def _ordered(bounds: tuple[float, float]) -> tuple[float, float]:
    if bounds[0] > bounds[1]:
        raise ValueError("give the lower bound first")
    return bounds


type Range = Annotated[tuple[NonNegativeFloat, NonNegativeFloat], AfterValidator(_ordered)]
type PositiveRange = Annotated[tuple[PositiveFloat, PositiveFloat], AfterValidator(_ordered)]
type SignedRange = Annotated[tuple[float, float], AfterValidator(_ordered)]


class Area(Record):
    """Uniform ranges from which poses are drawn. A range that is None spans all of the task's `goal_area`."""

    reach: PositiveRange | None = None
    """Distance from the robot's base."""
    bearing: SignedRange | None = None
    """Angle about the base, from +x towards +y."""
    yaw: SignedRange = (-math.pi, math.pi)

    def ranges(self, default: Workspace) -> tuple[SignedRange, SignedRange, SignedRange]:
        """The ranges of reach, bearing and yaw, with those of `default` for any that is None."""
        reach = self.reach or (default.inner, default.outer)
        bearing = self.bearing or (-default.half_angle, default.half_angle)
        return reach, bearing, self.yaw

    def contains(self, x: float, y: float, default: Workspace, tolerance: float = 1e-6) -> bool:
        """Whether a pose at this position could be drawn, give or take `tolerance` [m]."""
        (nearest, farthest), (rightmost, leftmost), _ = self.ranges(default)
        reach = math.hypot(x, y)
        bearing = math.atan2(y, x)
        beyond = max(nearest - reach, reach - farthest, reach * (rightmost - bearing), reach * (bearing - leftmost))
        return beyond <= tolerance and (not default.polygon or default.contains(x, y, tolerance))


MAX_ROD_SPEED = 0.10
"""The fastest that the rod moves [m/s]. Up to this speed, pushing is nearly quasi-static."""
STANDARD_START = (0.5, 0.2)
STANDARD_GOAL = (0.5, -0.2)
START_YAWS = 8
"""How many yaws the standard trials start at, evenly spaced."""
MAX_GOALS = 100

type Distance = Annotated[float, Field(gt=0, le=0.5)]
type Angle = Annotated[float, Field(gt=0, le=3.15)]  # half a turn, however it is rounded


class Tolerances(Record):
    """How near the goal an object must end, as a distance [m] and an angle [rad]."""

    success: tuple[Distance, Angle] = (0.03, math.radians(20))
    tight: tuple[Distance, Angle] = (0.01, math.radians(5))
    """A trial on the arm ends early once the object has settled within this."""
    fine: tuple[Distance, Angle] = (0.003, math.radians(2))
    """A policy that holds still does so while the object is within this."""

    @model_validator(mode="after")
    def _tight_is_tighter(self) -> "Tolerances":
        if any(tight > success for tight, success in zip(self.tight, self.success, strict=True)):
            raise ValueError("tight must be within success; give both")
        return self

    def describe(self, level: Literal["success", "tight", "fine"]) -> str:
        distance, angle = getattr(self, level)
        return f"{100 * distance:.3g} cm and {math.degrees(angle):.3g}°"


class StandardTrial(Record):
    """The trial that `eval` and `deploy` run. What is None is the usual one, moved into the task's goal area."""

    start: Point | Vector3 | None = None
    """Where the object starts. Without a yaw, that steps around the circle from trial to trial."""
    goal: Vector3 | None = None
    then: tuple[Vector3, ...] = Field((), max_length=MAX_GOALS - 1)
    """Further goals, to be reached in turn after `goal`."""
    random: bool = False
    """Whether `eval` draws each trial's start and first goal as training does."""
    layout: Literal["clutter", "gate"] | None = None
    """With one of these, `eval` draws each trial's start, goal and obstacles: one to five, or a wall with a gate."""
    seconds: float = Field(40.0, gt=0, le=600.0)
    """The time limit for each goal."""

    @model_validator(mode="after")
    def _layout_has_one_goal(self) -> "StandardTrial":
        if self.layout and self.then:
            raise ValueError("a layout is drawn for one goal; leave out `then` or `layout`")
        return self

    @field_validator("goal", mode="before")
    @classmethod
    def _has_a_yaw(cls, goal: object) -> object:
        if isinstance(goal, list | tuple) and len(goal) == 2:
            raise ValueError('give x, y and yaw; for a position alone, also set goal_yaw = "free"')
        return goal


class Probe(Record):
    """When the method `probe` has learned enough, and heads for the goal."""

    sigma: float = Field(0.0025, gt=0, le=0.1)
    """It stops once the centre of mass is known this well on both axes."""
    seconds: float = Field(60.0, gt=0, le=600.0)
    """It stops after this long at the latest."""


def _is_a_creep(bounds: tuple[float, float]) -> tuple[float, float]:
    if max(bounds) > 10:
        raise ValueError("a creep is at most 10")
    return bounds


class Randomisation(Record):
    """Uniform ranges, drawn for each environment at every reset."""

    mass_scale: PositiveRange = (0.8, 1.2)
    table_friction: PositiveRange = (0.3, 0.7)
    rod_friction: Range = (0.2, 0.8)
    rod_creep: Annotated[Range, AfterValidator(_is_a_creep)] = (0.0, 0.0)
    """In the planar engine, how far a rod that sticks still slips, for each unit that its friction moves the object."""
    support_scale: PositiveRange = (0.6, 1.7)
    """The planar engine's support radius, in radii of gyration of the object."""
    feet_share: float = Field(0.6, ge=0, le=1)
    """The share of its objects that stand on a few feet. The others have an ellipsoidal limit surface."""
    position_noise: Range = (0.0, 0.001)
    """Standard deviation of the tracked position."""
    yaw_noise: Range = (0.0, math.radians(0.6))
    pose_latency: Range = (0.0, 0.04)
    """Age of the tracked pose."""
    command_latency: Range = (0.0, 0.05)
    """Time before the arm acts on a target."""
    tracking_lag: PositiveRange = (0.01, 0.07)
    """Time constant with which the rod follows its set point."""
    offset: tuple[Offset, Offset] = (NO_OFFSET, NO_OFFSET)
    """The tracker's calibration offset: the lower bounds of its parts, then the upper ones."""

    @property
    def has_offset(self) -> bool:
        return any(map(any, self.offset))


class Variety(Record):
    """How the planar engine's tables differ in training. Each also gets a workspace of its own: a ring or a polygon."""

    size: PositiveRange = SIZES
    """The width across of generated shapes."""
    pusher_radius: PositiveRange = (0.003, 0.03)


class Situation(Record):
    """How an episode begins, in the robot's base frame."""

    start: Vector3
    goal: Vector3
    rod: Point

    @property
    def is_plausible(self) -> bool:
        """Whether its points are within some arm's reach, and its yaws could be radians, however unwrapped."""
        is_near = all(math.hypot(*point[:2]) <= FARTHEST_REACH for point in (self.start, self.goal, self.rod))
        return is_near and max(abs(self.start[2]), abs(self.goal[2])) < 3 * math.tau


class Focus(Record):
    """What a share of the training episodes is drawn near, as a twin measured it."""

    com: tuple[Point, ...] = ()
    """A convex polygon, in the object's frame."""
    situations: tuple[Situation, ...] = ()
    feet: Feet | None = None
    """What the object stands on whenever its centre of mass is drawn from `com`."""
    learned_correction: LearnedCorrection | None = None
    """What the planar engine adds to every push."""


class TaskSettings(Record):
    rate: float = Field(2.5, ge=0.5, le=20.0)
    """Control rate [Hz]."""
    max_step: float = Field(0.04, ge=0.002, le=0.1)
    """Farthest that a target may be from the rod."""
    window: int = Field(24, ge=1, le=256)
    """Control steps of history that the students see."""
    frame: Literal["object", "contact"] = "object"
    """The frame in which the policy acts and is told the centre of mass. That of the contact serves any outline."""
    variety: Variety | None = None
    goal_yaw: GoalYaw = "exact"
    holds_still: bool = False
    """Whether the policy is kept from pushing while the object is within the fine tolerance."""
    pusher: Pusher = Pusher()
    workspace: Workspace = Workspace()
    obstacles: Obstacles = ()
    """What stands on the table in trials. Training draws its own."""
    table: TablePolygon = ()
    """The table's top in trials. It is endless if this is empty, and always in training."""
    goal_margin: PositiveFloat = 0.12
    """Starts and goals keep this far inside the workspace, so that the rod can get around the object."""
    starts: Area = Area()
    goals: Area = Area()
    """With `starts`, where training draws its episodes."""
    near_start_share: float = Field(0.2, ge=0, le=1)
    """The share of those episodes that start beside their goal, so that the last centimetres are practised early."""
    trial: StandardTrial = StandardTrial()
    probe: Probe = Probe()
    tolerances: Tolerances = Tolerances()
    randomisation: Randomisation = Randomisation()
    rewards: RewardWeights = DEFAULT_REWARDS
    """The weight of each reward term."""
    observations: Observations = Field((DEFAULT_FEATURE_SET,), validate_default=True)
    """The terms of the policy's input, in order."""
    correction: Offset = NO_OFFSET
    """The calibration offset that the run takes off every tracked pose."""
    focus: Focus = Focus()

    @model_validator(mode="after")
    def _is_feasible(self) -> "TaskSettings":
        if self.max_step * self.rate > MAX_ROD_SPEED * (1 + 1e-9):
            raise ValueError(
                f"steps of {self.max_step:g} m at {self.rate:g} Hz exceed the rod's {MAX_ROD_SPEED:g} m/s; "
                f"lower the rate, or the step to {MAX_ROD_SPEED / self.rate:.3g} m"
            )
        if max(self.randomisation.pose_latency + self.randomisation.command_latency) > self.period:
            raise ValueError(
                "a latency may be at most one control period; lower the rate, or the latencies in [randomisation]"
            )
        inner, outer, half_angle = self.workspace.bounds
        if inner >= outer:
            raise ValueError("workspace.inner must be less than workspace.outer")
        if 2 * self.goal_margin >= min(outer - inner, half_angle * (inner + outer)):
            raise ValueError("goal_margin leaves no room in the workspace; lower it, or widen the workspace")
        try:
            self.workspace.shrunk(self.goal_margin)
        except ValueError:
            raise ValueError("goal_margin leaves no room in the polygon; lower it, or widen the polygon") from None
        return self

    @property
    def period(self) -> float:
        return 1 / self.rate

    @property
    def goal_area(self) -> Workspace:
        """Where the rod can get around the object."""
        return self.workspace.shrunk(self.goal_margin)

    def accepts_goal(self, x: float, y: float) -> bool:
        """Whether a goal is in `goal_area` or `goals`; or in the default goal area, with half of the margin left."""
        is_usual = _USUAL_GOAL_AREA.contains(x, y, tolerance=1e-6)
        if is_usual and self.workspace.contains(x, y, tolerance=-self.goal_margin / 2):
            return True
        return self.goal_area.contains(x, y, tolerance=1e-6) or self.goals.contains(x, y, self.goal_area)

    @property
    def trial_goal(self) -> Pose:
        return self.trial.goal or (*self.goal_area.nearest(*STANDARD_GOAL), 0.0)

    @property
    def trial_goals(self) -> tuple[Pose, ...]:
        return self.trial_goal, *self.trial.then

    def trial_start(self, index: int) -> Pose:
        """Where the object starts in the standard trial with this index, from 0."""
        start = self.trial.start or self.goal_area.nearest(*STANDARD_START)
        yaw = start[2] if len(start) == 3 else index % START_YAWS * math.tau / START_YAWS
        return start[0], start[1], yaw

    @property
    def stride(self) -> float:
        """The step size relative to the 4 cm at which rewards and the discount were tuned."""
        return self.max_step / 0.04

    @property
    def reward_interval(self) -> float:
        """What the rewards' rates are multiplied by: the time that a step takes at the rod's top speed [s].

        By default that is the period. So a slower rod earns what a fast one does over the same way.
        """
        return self.max_step / MAX_ROD_SPEED

    @property
    def episode_steps(self) -> int:
        """Length of a training episode: enough for 2.4 m of rod travel."""
        return round(2.4 / self.max_step)


class CorridorTask(TaskSettings):
    """A task as it is trained among obstacles: on `corridors`, with the `obstacle_terms`, until the first touch."""

    @classmethod
    def of(cls, settings: TaskSettings) -> "CorridorTask":
        """The policy's further features follow those that it has on a free table."""
        observations = (*settings.observations, *OBSTACLE_OBSERVATIONS)
        return cls(**dict(settings) | {"observations": observations, "rewards": OBSTACLE_REWARDS | settings.rewards})


_USUAL_GOAL_AREA = TaskSettings().goal_area

GENERAL_TASK = TaskSettings.model_validate(
    {
        "frame": "contact",
        "observations": ["contact_frame"],
        "rewards": GENERAL_REWARDS,
        "variety": {},
        "goal_yaw": "unless_round",
        "holds_still": True,
        "near_start_share": 0.05,
        "randomisation": {
            "rod_friction": (0.1, 0.8),
            "position_noise": (0.0, 0.002),
            "yaw_noise": (0.0, math.radians(1.5)),
            "pose_latency": (0.0, 0.15),
        },
    }
)
"""The task of a policy for more than one object. Its tracker may be as noisy and as late as a depth camera."""
