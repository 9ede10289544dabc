"""Terms as a task file and a run name them, without torch.

A name is that of a function in `observations`, `contact_observations` or `rewards`; or `module:function`.
"""

from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from phys2real.core.files import Record
from phys2real.core.plugins import is_import_path

DEFAULT_REWARDS = {
    "progress": 1.0,
    "success": 0.25,
    "nearness": 0.375,
    "rod_distance": -1.25,
    "object_crowding": -2.5,
    "rod_crowding": -12.5,
}
GENERAL_REWARDS = {
    "progress": 1.0,
    "success": 0.25,
    "nearness": 0.375,
    "precision": 0.375,
    "rod_distance": -1.25,
    "edge_crowding": -2.5,
    "rod_edge_crowding": -12.5,
}
"""Those of a policy for any outline and any workspace."""
REWARD_TERMS = tuple(DEFAULT_REWARDS | GENERAL_REWARDS)
FEATURE_SETS = {
    "object_frame": (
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
    "contact_frame": (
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
}
"""Named lists of a policy's observation terms. Stored checkpoints depend on each one's order, so it never changes."""
DEFAULT_FEATURE_SET = "object_frame"
POLICY_TERMS = frozenset(name for names in FEATURE_SETS.values() for name in names)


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
    """Keyword arguments of its function."""
    clip: tuple[float, float] | None = None
    scale: float | None = None


def _spelt_out(entries: Any) -> Any:
    """A name stands for its term with no options, and a set's name for all of its terms."""
    if not isinstance(entries, list | tuple):
        raise ValueError(f'give a list, such as ["{DEFAULT_FEATURE_SET}"]')
    spelt = []
    for entry in entries:
        if isinstance(entry, str):
            spelt += [{"name": name} for name in FEATURE_SETS.get(entry, [entry])]
        else:
            spelt.append(entry)
    return spelt


type Observations = Annotated[tuple[ObservationTerm, ...], Field(min_length=1), BeforeValidator(_spelt_out)]
type RewardWeights = Annotated[dict[str, float], AfterValidator(_known_rewards)]

OBSTACLE_OBSERVATIONS = tuple(
    ObservationTerm(name=f"phys2real.task.obstacle_terms:{name}")
    for name in ("obstacles_around", "obstacles_in_the_way", "obstacles_at_rod")
)
OBSTACLE_REWARDS = {
    "phys2real.task.obstacle_terms:touch": -5.0,
    "phys2real.task.obstacle_terms:obstacle_crowding": -0.6,
    "phys2real.task.obstacle_terms:rod_obstacle_crowding": -25.0,
}
"""With `OBSTACLE_OBSERVATIONS`, what a task gains in its phases among obstacles."""
