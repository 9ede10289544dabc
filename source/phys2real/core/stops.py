"""Every condition that ends a trial, and the words in which a user is told of it.

To add a stop condition:

1. Add it to `STOP_CONDITIONS`. Logs, records and reports then know it.
2. In `hardware/guards.py`, add a `Guard` that raises `Stop("its_name", "what happened, and the remedy")`, and list that
   in `trial_guards`. A check that must also act during `calibrate` goes in `hardware/arm_control.py`.
3. Add it to the list in `docs/robot.md`.

Some conditions need more:

- A threshold that users set goes in `Limits` and `_UNITS` (`hardware/cell.py`), and in `cell.example.toml`.
- A signal that guards do not get yet goes in `Tick`, which `hardware/trial.py` builds.
- A value that `Guard.record` returns needs a field of `TrialRecord` (`hardware/records.py`).
- To provoke it with `--fault`, add a fault in `hardware/simulated_cell/faults.py`.
- `diagnose` only prints its name, unless `checks.py` or `tracking.py` in `estimation/system_id` lists it under a cause.

The list is here, below the checks, because simulated trials and the diagnosis of logs use the same names.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Literal, NamedTuple

from phys2real.core.text import all_of, listed


class StopCondition(NamedTuple):
    """One way in which a trial can end.

    Attributes:
        name: The name that logs and records store. It must never change.
        words: What a user is told. It follows "stopped because", or for a completed trial, "Trial 1".
        check: What triggers it. Figures are the defaults, and `limits.*` are keys of the cell file.
        kind: What follows from it. Only a `completed` trial can be a success. After a `guard` the next trial may
            start. After an `arm` stop the operator must first see to the arm, so a rehearsal ends. A `signal` ends
            the deployment. A `simulation` stop occurs only in an evaluation.
        intervention: What the operator did to cause it, if anything. The trial's record keeps this.
    """

    name: str
    words: str
    check: str
    kind: Literal["completed", "guard", "arm", "signal", "simulation"] = "guard"
    intervention: str = ""


STOP_CONDITIONS = (
    StopCondition(
        "settled",
        words="ended off the goal",
        check="The object has been within the tight tolerance of its last goal for 2 s.",
        kind="completed",
    ),
    StopCondition(
        "time_limit",
        words="ran out of time",
        check="The time for the last goal is up.",
        kind="completed",
    ),
    # The tracker
    StopCondition(
        "stale_pose",
        words="the tracker sent no new pose",
        check="No new frame has come for 0.15 s (limits.pose_timeout).",
    ),
    StopCondition(
        "untracked",
        words="the tracker lost the object",
        check="For 0.15 s (limits.pose_timeout) the tracker has not seen the object, been unsure of it, or sent NaN.",
    ),
    StopCondition(
        "implausible_pose",
        words="the tracked pose was implausible",
        check="For 0.15 s (limits.pose_timeout) the object has seemed tilted by 15° or 2 cm off the table.",
    ),
    StopCondition(
        "tipped",
        words="the object tipped over",
        check="The object was lost, or its pose became implausible, while it was tilted by 7° or more.",
    ),
    StopCondition(
        "pose_jump",
        words="the tracked pose jumped",
        check="Between two poses it moved 2 cm (limits.pose_jump) or 14° (limits.yaw_jump) more than pushing can do.",
    ),
    StopCondition(
        "rod_in_object",
        words="the pusher seemed to be inside the object",
        check="While the pose stood still, the pusher went 6 cm (limits.blind_travel) into it, or entered three times.",
    ),
    # The object and its surroundings
    StopCondition(
        "object_moved",
        words="the object moved during the approach",
        check="The object moved by 1 cm or 6° before the pusher was down.",
    ),
    StopCondition(
        "other_moved",
        words="another object moved",
        check="An object that was to stay put moved by 1 cm, tipped or was lifted, or the pushed one ran into it.",
    ),
    StopCondition(
        "other_missing",
        words="another object went missing",
        check="For 1 s a depth camera sees its place empty, or for 2 s its marker is lost while the arm is far away.",
    ),
    StopCondition(
        "object_outside",
        words="the object left the workspace",
        check="The object's origin is 3 cm beyond the workspace.",
    ),
    StopCondition(
        "touched",
        words="an obstacle was touched",
        check="The object's footprint, at its tracked pose, intersects an obstacle.",
    ),
    StopCondition(
        "edge",
        words="the object came too near the table's edge",
        check="The estimated centre of mass is within 4 mm of the table's edge.",
    ),
    StopCondition(
        "intrusion",
        words="something came near the arm or the object",
        check="A depth camera sees something appear near the arm or the object, or keep moving for 10 s.",
    ),
    StopCondition(
        "no_route",
        words="no route to the goal was left",
        check="The planner or the approach finds no way, or a new obstacle is too near the arm.",
    ),
    # The method
    StopCondition(
        "policy_stalled",
        words="the method answered too late",
        check="The policy's process has not answered for 0.15 s (limits.policy_timeout), or 5 s more while it plans.",
    ),
    StopCondition(
        "policy_dead",
        words="the script or the method's process ended",
        check="The pipe to the policy's process has closed.",
    ),
    StopCondition(
        "policy_error",
        words="the method failed",
        check="The method raised an exception, or its target is not two finite numbers. The deployment ends.",
    ),
    # The arm
    StopCondition(
        "force",
        words="the force on the pusher was too high",
        check="The arm estimates more than 20 N (limits.force) on the pusher.",
    ),
    StopCondition(
        "scraping",
        words="the pusher scraped the table",
        check="For 0.3 s, clear of the object, the vertical force is 6 N (limits.scraping_force) off its free value.",
    ),
    StopCondition(
        "singularity",
        words="the arm was near a singularity",
        check="The arm has switched off its force estimate, so the force limit could not act.",
    ),
    StopCondition(
        "target_to_arm",
        words="the arm did not follow its command",
        check="The command would be more than 2 cm (limits.target_to_arm) from the pusher.",
    ),
    StopCondition(
        "reflex",
        words="a reflex of the arm was triggered",
        check="The arm's own collision or limit reflex has stopped it.",
        kind="arm",
    ),
    StopCondition(
        "user_stop",
        words="the stop button was pressed",
        check="The arm reports that its user has stopped it.",
        kind="arm",
        intervention="pressed the stop button",
    ),
    StopCondition(
        "arm_error",
        words="the connection to the arm failed",
        check="The connection failed, the driver raised an exception or hung, or the arm refused or ended control.",
        kind="arm",
    ),
    # The computer
    StopCondition(
        "loop_stalled",
        words="the safety checks stalled",
        check="One tick of the safety loop took over 0.1 s.",
    ),
    StopCondition(
        "log_error",
        words="the log could not be written",
        check="Writing a row of the log failed, as on a full disk. The deployment ends.",
    ),
    StopCondition(
        "interrupted",
        words="Ctrl-C was pressed",
        check="SIGINT was received.",
        kind="signal",
        intervention="pressed Ctrl-C",
    ),
    StopCondition(
        "terminated",
        words="the program was terminated",
        check="SIGTERM or SIGHUP was received.",
        kind="signal",
    ),
    StopCondition(
        "unfinished",
        words="the arm's process ended",
        check="The arm's process was killed, or hung for 20 s. The arm stops for lack of commands.",
    ),
    # Evaluations
    StopCondition(
        "toppled",
        words="the object toppled",
        check="The simulated object tilted past 45°.",
        kind="simulation",
    ),
    StopCondition(
        "fell",
        words="the object left the table",
        check="The simulated object went over the table's edge.",
        kind="simulation",
    ),
    StopCondition(
        "solver",
        words="the simulation diverged",
        check="The physics solver diverged, or threw the object.",
        kind="simulation",
    ),
)
_BY_NAME = {condition.name: condition for condition in STOP_CONDITIONS}


def stop_condition(name: str) -> StopCondition:
    """The entry of `STOP_CONDITIONS` with this name. Raises `ValueError` if there is none."""
    if name not in _BY_NAME:
        raise ValueError(f"there is no stop condition {name!r}")
    return _BY_NAME[name]


class Stop(Exception):
    """Raised by a check when the arm must stop at once.

    Args:
        reason: The name of one of `STOP_CONDITIONS`.
        detail: Sentences for the operator: what was measured, and the remedy.
        subject: The name of the object that caused it, if that is not the one that was being pushed.
    """

    def __init__(self, reason: str, detail: str, subject: str | None = None) -> None:
        super().__init__(reason, detail)
        self.subject = subject
        self.condition = stop_condition(reason)
        self.reason = reason
        self.detail = detail


def outcome_in_words(success: bool | None, stop: str | None, brief: bool = False) -> str:
    """How a trial ended, in words that follow its name: "succeeded", "ran out of time", "stopped because ...".

    Args:
        success: Whether the trial succeeded, or None if its log cannot tell.
        stop: The name of the stop that ended it, or None if its log names none. A user's log may hold any name.
        brief: Give a stop by its name alone, to fit a column.
    """
    if success:
        return "succeeded"
    condition = _BY_NAME.get("settled" if stop is None else stop)
    if condition is not None and condition.kind == "completed":
        return "has no known outcome" if success is None else condition.words
    if brief or condition is None:
        return f"stopped ({stop})"
    return f"stopped because {condition.words} ({stop})"


def endings_in_words(stops: Sequence[str | None]) -> tuple[str, bool]:
    """How failed trials with these stops ended, and whether all ended alike. If so, the words hold no counts."""
    counts = Counter(outcome_in_words(False, stop) for stop in stops)
    if len(counts) == 1:
        return next(iter(counts)), True
    return listed([f"{count:,} {words}" for words, count in counts.most_common()]), False


def failures_in_words(stops: Sequence[str | None]) -> str:
    """A sentence on how failed trials with these stops ended. It is empty if there are none."""
    if not stops:
        return ""
    endings, are_alike = endings_in_words(stops)
    if not are_alike:
        return f"Of the {len(stops):,} failures, {endings}."
    return f"{'The failed one' if len(stops) == 1 else all_of(len(stops), 'failure')} {endings}."
