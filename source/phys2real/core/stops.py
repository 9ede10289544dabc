"""How trials ended, in words that need no glossary."""

from collections import Counter
from collections.abc import Sequence

from phys2real.core.text import all_of, listed

STOP_CAUSES = {
    "stale_pose": "the tracker sent no new pose",
    "untracked": "the tracker lost the object",
    "implausible_pose": "the tracked pose was implausible",
    "tipped": "the object tipped over",
    "toppled": "the object toppled",
    "fell": "the object left the table",
    "solver": "the simulation diverged",
    "pose_jump": "the tracked pose jumped",
    "rod_in_object": "the rod seemed to be inside the object",
    "object_outside": "the object left the workspace",
    "object_moved": "the object moved during the approach",
    "touched": "an obstacle was touched",
    "edge": "the object came too near the table's edge",
    "intrusion": "something came near the arm or the object",
    "no_route": "no route to the goal was left",
    "policy_stalled": "the method answered too late",
    "policy_dead": "the method's process ended",
    "policy_error": "the method failed",
    "force": "the force on the rod was too high",
    "scraping": "the rod scraped the table",
    "singularity": "the arm was near a singularity",
    "target_to_arm": "the arm did not follow its command",
    "loop_stalled": "the safety checks stalled",
    "reflex": "a reflex of the arm was triggered",
    "user_stop": "the stop button was pressed",
    "arm_error": "the connection to the arm failed",
    "log_error": "the log could not be written",
    "interrupted": "Ctrl-C was pressed",
    "terminated": "the program was terminated",
    "unfinished": "the arm's process ended",
}
"""Why a trial was cut short, by the name of its stop in a deployment's record or an evaluation's log."""
_RAN_ITS_COURSE = {"time_limit": "ran out of time", "settled": "ended off the goal", None: "ended off the goal"}


def outcome_in_words(success: bool | None, stop: str | None, brief: bool = False) -> str:
    """How a trial ended, as what follows its name: "succeeded", "ran out of time", "stopped because ...".

    Args:
        success: Whether it succeeded, or None if its log cannot tell.
        stop: The name of the stop that ended it, or None if its log names none.
        brief: Give a stop by its name alone, to fit a table.
    """
    if success:
        return "succeeded"
    if stop in _RAN_ITS_COURSE:
        return "has no known outcome" if success is None else _RAN_ITS_COURSE[stop]
    if brief or stop not in STOP_CAUSES:
        return f"stopped ({stop})"
    return f"stopped because {STOP_CAUSES[stop]} ({stop})"


def endings_in_words(stops: Sequence[str | None]) -> tuple[str, bool]:
    """How some failed trials ended, from the stop of each; and whether all ended alike, which needs no counts."""
    counts = Counter(outcome_in_words(False, stop) for stop in stops)
    if len(counts) == 1:
        return next(iter(counts)), True
    return listed([f"{count:,} {words}" for words, count in counts.most_common()]), False


def failures_in_words(stops: Sequence[str | None]) -> str:
    """A sentence on how some failed trials ended, from the stop of each. It is empty if there are none."""
    if not stops:
        return ""
    endings, are_alike = endings_in_words(stops)
    if not are_alike:
        return f"Of the {len(stops):,} failures, {endings}."
    return f"{'The failed one' if len(stops) == 1 else all_of(len(stops), 'failure')} {endings}."
