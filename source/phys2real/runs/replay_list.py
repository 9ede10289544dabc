"""The file in which an evaluation lists the trials that can be replayed. Paths are relative to its folder."""

from phys2real.core.files import Record
from phys2real.objects.pusher import Pusher
from phys2real.task.scene import GoalYaw
from phys2real.task.surroundings import Obstacles, TablePolygon

REPLAYS_FILE = "replays.json"


class ListedTrial(Record):
    title: str
    log: str
    cause: str | None
    """Why it failed, or None for a success."""
    is_compared: bool
    """Whether it is the one trial of the first object and case that is kept for every method."""
    obstacles: Obstacles = ()


class TrialGroup(Record):
    """Trials that share an object and a pusher."""

    object: str
    """The folder of a copy of the object."""
    pusher: Pusher
    goal_yaw: GoalYaw
    trials: tuple[ListedTrial, ...]
    table: TablePolygon = ()


class ReplayList(Record):
    groups: tuple[TrialGroup, ...]
