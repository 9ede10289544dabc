"""Choosing, from push logs, the pushes of one object: what `identify`, `diagnose`, `fit` and `imitate` work on.

Their models hold one object and a pusher that stays on the table. So an episode is cut wherever the pusher lifts or
turns to another object, and a stretch in which a second object moves is left out. Any other log is kept as it is.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from phys2real.core.episode import NO_OBJECT
from phys2real.core.errors import InputError
from phys2real.core.logs.reading import Log
from phys2real.core.text import listed
from phys2real.geometry.arrays import Array
from phys2real.geometry.poses import wrap

LIFTED = 0.015
"""A pusher that is this much above its lowest height in an episode is not pushing [m]."""
_MOVED = (0.005, 0.1)
"""Another object has been pushed too if its pose changes by more than this [m, rad]."""
_AVERAGED_ROWS = 5


def pushed_names(logs: Sequence[Log]) -> list[str]:
    """The names of the objects that the logs push, in order of appearance."""
    names = []
    for episode in (episode for log in logs for episode in log.episodes):
        if episode.pushed is not None:
            names += [episode.objects[index].name for index in dict.fromkeys(episode.pushed) if index != NO_OBJECT]
    return list(dict.fromkeys(names))


def choose_name(logs: Sequence[Log], object_name: str, given: str | None) -> str | None:
    """Which of the objects in the logs is meant. It is None if they name no object.

    Args:
        logs: The logs.
        object_name: The name in the object's folder. It decides if the logs have an object of that name.
        given: The name that the user chose, if any.

    Raises:
        InputError: The logs do not push that object, or they push several and none has the object's name.
    """
    pushed = pushed_names(logs)
    on_table = {track.name for log in logs for episode in log.episodes for track in episode.objects}
    name = given or (object_name if object_name in on_table else None)
    if not on_table and given:
        raise InputError("The logs name no object, so leave out --name.")
    if name is None and len(pushed) <= 1:
        return next(iter(pushed), None)
    if name not in pushed:
        problem = f"none of them is called {object_name}" if name is None else f"never {name}"
        raise InputError(
            f"The logs push {listed(pushed) or 'nothing'}, and {problem}. Choose one with --name, or give other logs."
        )
    return name


def pushes_of(log: Log, name: str | None, object_height: float) -> Log:
    """The log with only the stretches in which the pusher is down and pushes this object alone. There may be none.

    Args:
        log: The log.
        name: The object, from `choose_name`. An episode that names no object is taken to be of this one.
        object_height: The object's height [m]. A pusher above it is not pushing.
    """
    episodes = []
    warnings = list(log.warnings)
    for episode in log.episodes:
        is_kept = np.ones(len(episode.t), bool)
        if episode.pusher_height is not None:
            lowest = max(float(np.nanmin(episode.pusher_height)), 0.0)
            highest: float = min(lowest + LIFTED, max(object_height, LIFTED))
            is_kept &= ~(episode.pusher_height > highest)
        if episode.pushed is not None:
            is_kept &= np.isin(episode.pushed, [i for i, track in enumerate(episode.objects) if track.name == name])
        edges = np.flatnonzero(np.diff(np.pad(is_kept, 1).astype(int))).reshape(-1, 2)
        for first, end in edges:
            stretch = episode.between(first, end)
            if end < len(episode.t) and stretch.objects and not _has_moved(stretch.pose):
                continue  # the pusher has yet to rise from its last move
            if moved := [track.name for track in stretch.objects if track.name != name and _has_moved(track.pose)]:
                warnings.append(
                    f"The push of {name} at t = {stretch.t[0]:.1f} s in {log.path} is left out, since it also moves "
                    f"{listed(moved)}."
                )
            else:
                episodes.append(stretch)
    return replace(log, episodes=episodes, warnings=warnings)


def pushes_in(logs: Sequence[Log], object_name: str, object_height: float, given: str | None) -> list[Log]:
    """`pushes_of` the object that `choose_name` finds, for each log that has any.

    Args:
        logs: The logs.
        object_name: The name in the object's folder.
        object_height: The object's height [m].
        given: The name that the user chose, if any.

    Raises:
        InputError: It is not clear which object is meant, or no log has a push of it alone.
    """
    name = choose_name(logs, object_name, given)
    chosen = [pushes_of(log, name, object_height) for log in logs]
    require_pushes(chosen, name or object_name)
    left_out = [warning for log in chosen if not log.episodes for warning in log.warnings]
    first, *others = (log for log in chosen if log.episodes)
    return [replace(first, warnings=[*first.warnings, *left_out]), *others]


def require_pushes(logs: Sequence[Log], name: str) -> None:
    """Refuse logs in which `pushes_of` has left no push of the object of this name."""
    if not any(log.episodes for log in logs):
        raise InputError(
            f"The logs have no push of {name} alone: the pusher is lifted, or other objects move too. Give a log in "
            "which it is pushed in the clear."
        )


def _has_moved(poses: Array) -> bool:
    seen = poses[np.isfinite(poses).all(axis=1)]
    if len(seen) == 0:
        return False
    change = seen - seen[0]
    change[:, 2] = wrap(change[:, 2])
    rows = min(_AVERAGED_ROWS, (len(seen) + 1) // 2)
    x, y, yaw = np.median(change[-rows:], axis=0) - np.median(change[:rows], axis=0)
    return bool(np.hypot(x, y) > _MOVED[0] or abs(yaw) > _MOVED[1])
