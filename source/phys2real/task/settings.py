"""`TaskSettings`: what a policy is trained to do, apart from the object. This module does not import torch.

Units are metres, radians and seconds, and positions are in the robot's base frame. How a trained policy is tested is
a separate value (`task.protocol`), as are the table and the obstacles (`task.surroundings`). `task.file` reads all
three from one file.
"""

import math
from numbers import Real
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import AfterValidator, Field, NonNegativeFloat, PositiveFloat, model_validator

from phys2real.core.errors import InputError
from phys2real.core.files import Record
from phys2real.core.options import require_within
from phys2real.geometry.offsets import NO_OFFSET, Offset
from phys2real.objects.pusher import Pusher
from phys2real.objects.shapes import SIZES
from phys2real.task.presets import (
    GENERAL,
    PAPER,
    PRESETS,
    ActionFrame,
    Observations,
    ObservationTerm,
    Preset,
    RewardWeights,
)
from phys2real.task.scene import GoalYaw
from phys2real.task.twin import TwinFit
from phys2real.task.workspace import Workspace

QUASI_STATIC_SPEED = 0.10
"""Up to this speed an object's inertia hardly matters. It is the default, and policies are trained within it [m/s]."""
SPEEDS = (0.05, 0.5)
RATES = (2.5, 20.0)
"""The ranges of the pusher's top speed [m/s] and of the control rate [Hz] that a user may choose for any run."""
USUAL_STROKE = 0.025
"""At another pace than it was trained at, a policy chooses its move anew after about this much travel [m]."""


def _ordered(bounds: tuple[float, float]) -> tuple[float, float]:
    if bounds[0] > bounds[1]:
        raise ValueError("give the lower bound first")
    return bounds


def _plausible_creep(bounds: tuple[float, float]) -> tuple[float, float]:
    if max(bounds) > 10:
        raise ValueError("a creep is at most 10")
    return bounds


type Range = Annotated[tuple[NonNegativeFloat, NonNegativeFloat], AfterValidator(_ordered)]
type PositiveRange = Annotated[tuple[PositiveFloat, PositiveFloat], AfterValidator(_ordered)]
type SignedRange = Annotated[tuple[float, float], AfterValidator(_ordered)]
type Distance = Annotated[float, Field(gt=0, le=0.5)]
type Angle = Annotated[float, Field(gt=0, le=3.15)]  # half a turn, however it is rounded


class Area(Record):
    """Uniform ranges, in polar coordinates about the robot's base, from which start or goal poses are drawn.

    A range that is None spans the whole of `TaskSettings.goal_area`.
    """

    reach: PositiveRange | None = None
    """Distance from the base [m]."""
    bearing: SignedRange | None = None
    """Angle about the base, from +x towards +y [rad]."""
    yaw: SignedRange = (-math.pi, math.pi)

    def ranges(self, default: Workspace) -> tuple[SignedRange, SignedRange, SignedRange]:
        """Return the ranges of reach, bearing and yaw. Those of `default` replace any that is None."""
        reach = self.reach or (default.inner, default.outer)
        bearing = self.bearing or (-default.half_angle, default.half_angle)
        return reach, bearing, self.yaw

    def contains(self, x: float, y: float, default: Workspace, tolerance: float = 1e-6) -> bool:
        """Return whether a pose could be drawn at a position.

        Args:
            x: The position's x [m].
            y: The position's y [m].
            default: The region that replaces any range that is None.
            tolerance: How far outside the position may lie [m].
        """
        (nearest, farthest), (rightmost, leftmost), _ = self.ranges(default)
        reach = math.hypot(x, y)
        bearing = math.atan2(y, x)
        beyond = max(nearest - reach, reach - farthest, reach * (rightmost - bearing), reach * (bearing - leftmost))
        return beyond <= tolerance and (not default.polygon or default.contains(x, y, tolerance))


class Tolerances(Record):
    """How close to the goal the object must be. Each level is a position error [m] and a yaw error [rad]."""

    success: tuple[Distance, Angle] = (0.03, math.radians(20))
    """A trial succeeds if the object ends within this tolerance."""
    tight: tuple[Distance, Angle] = (0.01, math.radians(5))
    """A trial on the arm ends early once the object has settled within this tolerance."""
    fine: tuple[Distance, Angle] = (0.003, math.radians(2))
    """With `TaskSettings.holds_still`, the pusher stops while the object is within this tolerance."""

    @model_validator(mode="after")
    def _tight_is_tighter(self) -> "Tolerances":
        if any(tight > success for tight, success in zip(self.tight, self.success, strict=True)):
            raise ValueError("tight must be within success; give both")
        return self

    def describe(self, level: Literal["success", "tight", "fine"]) -> str:
        """Return one level in words, such as "3 cm and 20°"."""
        distance, angle = getattr(self, level)
        return f"{100 * distance:.3g} cm and {math.degrees(angle):.3g}°"


class Randomisation(Record):
    """Domain randomisation: uniform ranges, sampled for each environment at every reset."""

    mass_scale: PositiveRange = (0.8, 1.2)
    """A factor on the object's nominal mass."""
    table_friction: PositiveRange = (0.3, 0.7)
    rod_friction: Range = (0.2, 0.8)
    rod_creep: Annotated[Range, AfterValidator(_plausible_creep)] = (0.0, 0.0)
    """Planar engine only: how far a sticking pusher still slips, per unit of motion that its friction causes."""
    support_scale: PositiveRange = (0.6, 1.7)
    """Planar engine only: the limit surface's radius (greatest torque over greatest force), in radii of gyration."""
    feet_share: float = Field(0.6, ge=0, le=1)
    """Planar engine only: the share of objects that stand on four feet. The rest have an ellipsoidal limit surface."""
    position_noise: Range = (0.0, 0.001)
    """Standard deviation of the tracked position [m]."""
    yaw_noise: Range = (0.0, math.radians(0.6))
    """Standard deviation of the tracked yaw [rad]."""
    pose_latency: Range = (0.0, 0.04)
    """Age of the tracked pose [s]."""
    command_latency: Range = (0.0, 0.05)
    """Delay before the arm acts on a new target [s]."""
    tracking_lag: PositiveRange = (0.01, 0.07)
    """Time constant with which the pusher follows its set point [s]."""
    offset: tuple[Offset, Offset] = (NO_OFFSET, NO_OFFSET)
    """The tracker's calibration error: the lower bounds of its components, then the upper bounds."""

    @property
    def has_offset(self) -> bool:
        return any(map(any, self.offset))


class Variety(Record):
    """How the environments differ from one another in training. Each also gets its own workspace: a ring or a polygon.

    Isaac Lab varies only the objects, because all its arms share one pusher.
    """

    size: PositiveRange = SIZES
    """The diameter of generated shapes [m]."""
    pusher_radius: PositiveRange = (0.003, 0.03)
    """The pusher's radius [m]."""


class Corridors(Record):
    """The obstacles that are drawn in training: one straight leg of a route, with obstacles close beside it."""

    longest_leg: PositiveFloat = 0.55
    """The greatest length of the leg [m]."""
    gate_share: float = Field(0.35, ge=0, le=1)
    """The share of environments in which the object must pass through a gate, narrow side first."""
    gate_gap: Range = (0.02, 0.05)
    """The clearance between the object and each side of a gate [m]."""
    block_gap: Range = (0.015, 0.08)
    """The clearance between any other obstacle and the area that the object sweeps [m]."""
    max_blocks: int = Field(4, ge=1)


class Pace(NamedTuple):
    """How quickly a policy is run."""

    speed: float
    """The pusher's top speed [m/s]."""
    rate: float
    """The control rate [Hz]."""


class TaskSettings(Record):
    """The task that a policy is trained on. The defaults are those of the `PAPER` preset."""

    rate: float = Field(2.5, ge=0.5, le=20.0)
    """Control rate [Hz]."""
    max_step: float = Field(0.04, ge=0.002, le=SPEEDS[1] / RATES[0])
    """The pusher's longest move in one control period [m]."""
    window: int = Field(24, ge=1, le=256)
    """The number of control steps of history that the adaptation ensemble sees."""
    frame: ActionFrame = "object"
    """The frame in which the policy acts. It selects the `preset`."""
    variety: Variety | None = None
    """With None, all environments share one pusher and one workspace."""
    goal_yaw: GoalYaw = "exact"
    holds_still: bool = False
    """Whether the controller stops the pusher while the object is within the fine tolerance."""
    pusher: Pusher = Pusher()
    workspace: Workspace = Workspace()
    goal_margin: PositiveFloat = 0.12
    """Starts and goals keep this far inside the workspace, so that the pusher can get around the object [m]."""
    starts: Area = Area()
    """Where training episodes start."""
    goals: Area = Area()
    """Where their goals are."""
    near_start_share: float = Field(0.2, ge=0, le=1)
    """The share of episodes that start close to their goal, so that the last centimetres are practised early."""
    tolerances: Tolerances = Tolerances()
    randomisation: Randomisation = Randomisation()
    rewards: RewardWeights = PAPER.rewards
    """The weight of each reward term."""
    observations: Observations = Field(PAPER.observations, validate_default=True)
    """The terms of the policy's input, in order."""
    twin: TwinFit = TwinFit()
    """What training in a digital twin adds. It is part of the task, because the trained graphs depend on it."""
    terminations: tuple[str, ...] = Field((), exclude=True)
    """The terms in `task.rewards` that end an episode early. Like `corridors`, this is no key of the task file."""
    corridors: Corridors | None = Field(None, exclude=True)
    """The obstacles to draw in training. With None, the table is empty."""

    @model_validator(mode="after")
    def _is_feasible(self) -> "TaskSettings":
        if self.speed > SPEEDS[1] * (1 + 1e-9):
            raise ValueError(
                f"steps of {self.max_step:g} m at {self.rate:g} Hz exceed the pusher's {SPEEDS[1]:g} m/s; "
                f"lower the rate, or the step to {SPEEDS[1] / self.rate:.3g} m"
            )
        if self.randomisation.command_latency[1] > self.period:
            raise ValueError("randomisation.command_latency may be at most one control period; lower it, or the rate")
        if self.randomisation.pose_latency[1] > (oldest := self.as_trained.period):
            raise ValueError(f"randomisation.pose_latency may be at most {oldest:g}; give seconds")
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
    def preset(self) -> Preset:
        """The parts of the formulation that a task file cannot change one by one."""
        return PRESETS[self.frame]

    @property
    def period(self) -> float:
        """The control period [s]."""
        return 1 / self.rate

    @property
    def speed(self) -> float:
        """The pusher's top speed [m/s]."""
        return self.max_step * self.rate

    @property
    def pace(self) -> Pace:
        return Pace(self.speed, self.rate)

    @property
    def as_trained(self) -> Self:
        """The task at the speed and the rate at which a policy is trained for it.

        Training is quasi-static, and its poses are at most one period old. A quicker task is trained at the default
        pace, and `control.pacing` runs the policy at the task's own.
        """
        if self.speed <= QUASI_STATIC_SPEED * (1 + 1e-9) and self.randomisation.pose_latency[1] <= self.period:
            return self
        return self.model_copy(update={name: type(self).model_fields[name].default for name in ("rate", "max_step")})

    def at_pace(self, speed: float | None, rate: float | None) -> dict[str, float]:
        """Return the values of `rate` and `max_step` for a top speed [m/s] and a control rate [Hz].

        What is None stays as it is, except that the rate rises if its steps would be longer than the policy's.
        """
        speed = self.speed if speed is None else speed
        if rate is None:
            fits = speed * self.period <= self.as_trained.max_step * (1 + 1e-9)
            rate = self.rate if fits else min(max(speed / USUAL_STROKE, self.rate), RATES[1])
        return {"rate": rate, "max_step": speed / rate}

    def with_pace(self, speed: float | None, rate: float | None) -> Self:
        """Return the task at a top speed [m/s] and a control rate [Hz] from a user's input, as in `at_pace`."""
        if speed is None and rate is None:
            return self
        for name, value, bounds, unit in (("speed", speed, SPEEDS, "metres a second"), ("rate", rate, RATES, "hertz")):
            if isinstance(value, bool) or not isinstance(value, Real | None):
                raise InputError(f"{name} must be a number, in {unit}, not {value!r:.80}.")
            require_within(name, value, bounds, unit)
        return self.model_copy(update=self.at_pace(speed, rate))

    @property
    def stride(self) -> float:
        """The step size relative to 4 cm, at which the rewards and the discount factor were tuned."""
        return self.max_step / 0.04

    @property
    def reward_interval(self) -> float:
        """The time that one step takes at `QUASI_STATIC_SPEED` [s]. Reward rates are multiplied by it.

        By default it equals the period. A slower pusher therefore earns the same reward over the same distance.
        """
        return self.max_step / QUASI_STATIC_SPEED

    @property
    def episode_steps(self) -> int:
        """The length of a training episode in control steps: enough for 2.4 m of pusher travel."""
        return round(2.4 / self.max_step)

    @property
    def goal_area(self) -> Workspace:
        """The part of the workspace in which the pusher can get all the way around the object."""
        return self.workspace.shrunk(self.goal_margin)

    def accepts_goal(self, x: float, y: float) -> bool:
        """Return whether a goal position [m] is accepted.

        It is if it lies in `goal_area` or in `goals`. So is any goal of the default task, as long as half of
        `goal_margin` is left around it.
        """
        is_usual = _DEFAULT_GOAL_AREA.contains(x, y, tolerance=1e-6)
        if is_usual and self.workspace.contains(x, y, tolerance=-self.goal_margin / 2):
            return True
        return self.goal_area.contains(x, y, tolerance=1e-6) or self.goals.contains(x, y, self.goal_area)

    def with_obstacle_terms(self) -> Self:
        """Return the task as it is trained among obstacles.

        The new observation terms come last, so a policy that was trained without them keeps its weights.
        """
        preset = self.preset
        added = tuple(ObservationTerm(name=name) for name in preset.obstacle_observations)
        changes = {
            "observations": self.observations + added,
            "rewards": preset.obstacle_rewards | self.rewards,
            "terminations": preset.obstacle_terminations,
            "corridors": Corridors(),
        }
        return self.model_copy(update=changes)


_DEFAULT_GOAL_AREA = TaskSettings().goal_area

GENERAL_TASK = TaskSettings.model_validate(GENERAL.task_defaults)
"""The default task of a run that pushes more than one object."""
