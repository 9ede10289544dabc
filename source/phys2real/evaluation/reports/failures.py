"""Why trials failed, in words, for the summary and the report."""

from collections import Counter
from collections.abc import Collection, Iterator

from phys2real.core.episode import DIVERGED, FELL, TOPPLED, TOUCHED
from phys2real.core.text import counted, listed
from phys2real.evaluation.outcomes import CAUSES, MISSED, STRUCK, STUCK
from phys2real.evaluation.statistics import Result

_FAILURE_VERBS = {
    "time": "was not at its goal in time",
    TOUCHED: "touched an obstacle",
    TOPPLED: "toppled",
    FELL: "fell off the table",
    DIVERGED: "was lost by the simulator",
    STUCK: "was stuck",
    STRUCK: "was hit by the arm from above",
    MISSED: "was left off its goal",
}
"""For each cause of failure, the words that follow the name of the object that it concerns."""
_MOST_NAMED = 5


def cause_in_words(cause: str) -> str:
    """Why a trial failed, as a clause such as "the object tilted past 45°"."""
    return CAUSES.get(cause, "the engine ended it")


def failure_in_words(cause: str, culprit: str | None) -> str:
    """Why a trial of several objects failed, as a clause such as "mug toppled"."""
    return f"{culprit or 'the arm or an object'} {_FAILURE_VERBS.get(cause, 'failed')}"


def failures_by_object(result: Result) -> Iterator[tuple[str, str, int]]:
    """Each cause of failure, the object that it concerns, and the number of trials. No one object is an empty name."""
    for cause, count in result.failures.items():
        culprits = (result.culprits or {}).get(cause, {})
        yield from ((cause, name, own) for name, own in culprits.items())
        if rest := count - sum(culprits.values()):
            yield cause, "", rest


def failure_sentences(results: Collection[Result], noun: str) -> Iterator[str]:
    """Count the trials in which the object toppled or fell; or with several objects, each failure and the bumps.

    `results` has an entry for each method or run, and `noun` says which of the two.
    """
    over_all = f"Over all {noun}s, " if len(results) > 1 else ""
    counts: Counter[tuple[str, str]] = Counter()
    for result in results:
        counts += Counter({(cause, name): count for cause, name, count in failures_by_object(result)})
    if all(result.culprits is None for result in results):
        accidents = {cause: count for cause in (TOPPLED, FELL) if (count := counts[cause, ""])}
        if clauses := [f"{_FAILURE_VERBS[cause]} in {counted(count, 'trial')}" for cause, count in accidents.items()]:
            yield f"{over_all}{'the' if over_all else 'The'} object {' and '.join(clauses)}."
        return
    commonest = counts.most_common(_MOST_NAMED)
    clauses = [f"{failure_in_words(*key)} in {counted(count, 'trial')}" for key, count in commonest]
    if others := counts.total() - sum(count for _, count in commonest):
        clauses.append(f"{counted(others, 'more trial')} failed in other ways")
    if clauses:
        yield f"{over_all or 'Among the failures, '}{listed(clauses)}."
    if bumps := sum(result.bumps or 0 for result in results):
        yield f"An object was moved by accident in {counted(bumps, 'trial')}."
