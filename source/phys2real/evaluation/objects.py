"""One run's figures over several objects."""

from collections.abc import Sequence

from phys2real.core.files import Record
from phys2real.evaluation.evaluation import Evaluation
from phys2real.evaluation.statistics import Result, summarise


class OverObjects(Record):
    """One run and method, with the trials of all its objects and cases together."""

    run: str
    engine: str
    objects: int
    result: Result
    worst_object: str
    worst: Result
    """That of the object and the case with the fewest successes."""


def pool_objects(evaluations: Sequence[Evaluation]) -> list[OverObjects]:
    """A row for each method of every run that met more than one object on an engine."""
    groups: dict[tuple[str, str, str], list[Evaluation]] = {}
    for evaluation in evaluations:
        for method in evaluation.methods:
            groups.setdefault((evaluation.label or evaluation.run.name, evaluation.engine, method), []).append(
                evaluation
            )
    return [_pooled(*key, group) for key, group in groups.items() if len(group) > 1]


def _pooled(run: str, engine: str, method: str, evaluations: Sequence[Evaluation]) -> OverObjects:
    outcomes = [outcome for each in evaluations for case in each.cases for outcome in each.outcomes[case.name, method]]
    named = [(each.run.obj.name, result) for each in evaluations for result in each.results if result.method == method]
    worst_object, worst = min(named, key=lambda pair: (pair[1].success_rate, pair[1].tight_rate))
    result = summarise("all", method, outcomes)
    return OverObjects(
        run=run, engine=engine, objects=len(evaluations), result=result, worst_object=worst_object, worst=worst
    )
