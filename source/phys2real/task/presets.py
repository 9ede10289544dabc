"""The two presets of the pushing task, and the names of their terms. This module does not import torch.

`PAPER` is the formulation of the Phys2Real paper: one object, observed and pushed in the object's frame. `GENERAL`
observes and acts in the contact frame (see `task.contact`), so one policy serves any outline, pusher and workspace.
Everything in which they differ is a field of `Preset`. Other code reads those fields, and never asks which preset it
has.

A term is named after its function in `task.observations`, `task.contact_observations` or `task.rewards`. To add a
built-in term, write the function there and list its name in a preset here. A user's own term is named
`module:function` in a task file, and needs no change here.
"""

import math
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from phys2real.core.files import Record
from phys2real.core.plugins import is_import_path
from phys2real.task.training import GENERAL_HYPERPARAMETERS, PAPER_HYPERPARAMETERS, Hyperparameters

type ActionFrame = Literal["object", "contact"]


@dataclass(frozen=True, kw_only=True)
class Preset:
    """One formulation of the task. The first three fields are defaults, which a task file may change."""

    observations: tuple[str, ...]
    """The terms of the policy's input, in order. Stored checkpoints depend on this order, so it must not change."""
    rewards: dict[str, float]
    """The weight of each reward term."""
    other_defaults: dict[str, Any] = field(default_factory=dict)
    """Other keys of the task file whose defaults differ from those of `TaskSettings`."""

    action: str
    """The function in `task.action` that turns the policy's action into a move of the pusher."""
    com_observation: str
    """The term that gives the teacher its centre of mass (CoM)."""
    com_group_is_estimate: bool
    """Whether that term equals the adaptation ensemble's output, so that the teacher can take the output as it is."""
    com_label: str
    """The term that the adaptation ensemble is trained to predict. The critic sees it too."""
    estimate_frame: Literal["object", "principal"]
    """The frame and unit in which the ensemble works: a key of `task.transitions.ESTIMATE_FRAMES`."""
    critic_observations: tuple[str, ...]
    """The privileged terms, which only the critic sees."""
    com_noise_scale: tuple[float, float] | None = None
    """In phase 1.5, the noise on the CoM is multiplied by a factor from this range, and by the object's relative size.
    With None, the noise has the same standard deviation in every episode."""

    obstacle_observations: tuple[str, ...] = ()
    """The terms appended to the policy's input for training among obstacles. Without any, there is no such training."""
    obstacle_rewards: dict[str, float] = field(default_factory=dict)
    """The rewards added for that training."""
    obstacle_terminations: tuple[str, ...] = ()
    """The terms that end such an episode early."""

    takes_many_objects: bool
    """Whether one policy can be trained on several outlines."""
    sees_polygon_workspace: bool
    """Whether the policy observes a workspace of any shape. Otherwise it observes only the ring's two circles."""
    always_resolves_goal_yaw: bool
    """Whether the policy picks the nearest equivalent goal yaw from `Scene.equal_yaws` even if it is trained with
    `goal_yaw = "exact"`."""
    stall_dither: float = 0.0
    """Standard deviation of the noise that the controller adds to the policy's input pose when it stalls [m]."""
    hyperparameters: Hyperparameters
    """The sizes of the networks, and the settings of PPO and of the adaptation ensemble."""
    may_use_short_rollouts: bool
    """Whether a compact object may be trained with short PPO rollouts on a CPU, which is faster."""
    final_episodes: int
    """The number of trials for each scenario and method with which `train` ends."""

    @property
    def task_defaults(self) -> dict[str, Any]:
        """The preset as keys of a task file."""
        return {"observations": self.observations, "rewards": self.rewards} | self.other_defaults


PAPER = Preset(
    observations=(
        "turn_to_goal",
        "rod_gap",
        "reaches",
        "rod_bearing",
        "rod_at_edge",
        "object_room",
        "goal_distance",
        "rod_position",
        "contact_normal",
        "goal_far",
        "goal_near",
        "base_direction",
        "unfinished_move",
        "push_effect",
        "turn_size",
    ),
    rewards={
        "progress": 1.0,
        "success": 0.25,
        "nearness": 0.375,
        "rod_distance": -1.25,
        "object_crowding": -2.5,
        "rod_crowding": -12.5,
    },
    action="object_frame_move",
    com_observation="com",
    com_group_is_estimate=True,
    com_label="true_com",
    estimate_frame="object",
    critic_observations=("true_contact", "true_response", "true_error"),
    takes_many_objects=False,
    sees_polygon_workspace=False,
    always_resolves_goal_yaw=False,
    hyperparameters=PAPER_HYPERPARAMETERS,
    may_use_short_rollouts=True,
    final_episodes=64,
)

GENERAL = Preset(
    observations=(
        "turn_left",
        "way_left",
        "contact_gap",
        "contact_lever",
        "outline_beside",
        "hull_gap",
        "shoulders",
        "edge_at_rod",
        "edge_at_object",
        "edge_at_shoulders",
        "move_left",
        "sizes",
    ),
    rewards={
        "progress": 1.0,
        "success": 0.25,
        "nearness": 0.375,
        "precision": 0.375,
        "rod_distance": -1.25,
        "edge_crowding": -2.5,
        "rod_edge_crowding": -12.5,
    },
    other_defaults={
        "frame": "contact",
        "variety": {},
        "goal_yaw": "unless_round",
        "holds_still": True,
        "near_start_share": 0.05,
        "randomisation": {  # wide enough for a depth camera, which is noisier and slower than motion capture
            "rod_friction": (0.1, 0.8),
            "position_noise": (0.0, 0.002),
            "yaw_noise": (0.0, math.radians(1.5)),
            "pose_latency": (0.0, 0.15),
        },
    },
    action="contact_frame_move",
    com_observation="contact_com",
    com_group_is_estimate=False,
    com_label="principal_com",
    estimate_frame="principal",
    critic_observations=("true_contact", "true_response", "true_error", "true_contact_com", "true_tracking"),
    com_noise_scale=(0.0, 2.0),  # from an exact estimate to one that has seen no push yet
    obstacle_observations=("obstacles_around", "obstacles_in_the_way", "obstacles_at_rod"),
    obstacle_rewards={"touch": -5.0, "obstacle_crowding": -0.6, "rod_obstacle_crowding": -25.0},
    obstacle_terminations=("touched",),
    takes_many_objects=True,
    sees_polygon_workspace=True,
    always_resolves_goal_yaw=True,
    stall_dither=0.002,
    hyperparameters=GENERAL_HYPERPARAMETERS,
    may_use_short_rollouts=False,
    final_episodes=32,
)

PRESETS: dict[ActionFrame, Preset] = {"object": PAPER, "contact": GENERAL}
"""The presets, by the value of the task file's key `frame`."""
FEATURE_SETS = {f"{frame}_frame": preset.observations for frame, preset in PRESETS.items()}
"""In a task file's `observations`, each of these names stands for all of a preset's observation terms."""
POLICY_TERMS = frozenset(name for each in PRESETS.values() for name in each.observations + each.obstacle_observations)
REWARD_TERMS = tuple({name: None for each in PRESETS.values() for name in each.rewards | each.obstacle_rewards})
"""With `POLICY_TERMS`, the built-in terms that a task file may name."""


def _known_observation(name: str) -> str:
    if name not in POLICY_TERMS and not is_import_path(name):
        choices = ", ".join([*FEATURE_SETS, *sorted(POLICY_TERMS)])
        raise ValueError(f"{name!r:.80} is no observation term. Give module:function, or one of: {choices}")
    return name


def _known_rewards(weights: dict[str, float]) -> dict[str, float]:
    for name in weights:
        if name not in REWARD_TERMS and not is_import_path(name):
            choices = ", ".join(REWARD_TERMS)
            raise ValueError(f'{name!r:.80} is no reward term. Give "module:function", or one of: {choices}')
    return weights


class ObservationTerm(Record):
    """One term of a policy's input. As in Isaac Lab, its features are first clipped and then scaled."""

    name: Annotated[str, AfterValidator(_known_observation)]
    params: dict[str, Any] = Field(default_factory=dict)
    """Keyword arguments of the term's function."""
    clip: tuple[float, float] | None = None
    scale: float | None = None


def _expand_names(entries: Any) -> Any:
    """Replace each bare name by a term with default options, and each of `FEATURE_SETS` by its terms."""
    if not isinstance(entries, list | tuple):
        raise ValueError('give a list, such as ["object_frame"]')
    expanded = []
    for entry in entries:
        if isinstance(entry, str):
            expanded += [{"name": name} for name in FEATURE_SETS.get(entry, [entry])]
        else:
            expanded.append(entry)
    return expanded


type Observations = Annotated[tuple[ObservationTerm, ...], Field(min_length=1), BeforeValidator(_expand_names)]
type RewardWeights = Annotated[dict[str, float], AfterValidator(_known_rewards)]
