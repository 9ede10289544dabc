"""The summary that `eval` and `train` lead with: a few sentences, and one small listing that supports them.

Each method is compared with `filter`, or else with the first one, over all objects and scenarios together. With several
runs, each is also compared with the first run, on that method. The summary says:

- "succeeded more (less) often" if an exact sign test on the paired trials shows it;
- "took more (less) time" if the interval of the paired ratio of mean times excludes 1, and the change is at least 5%;
- "alike" or "differs by at most" if neither holds and the intervals rule out `ALIKE_SUCCESS` or `ALIKE_TIME`;
- "too few trials to tell" otherwise.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from phys2real.core.text import counted, listed
from phys2real.evaluation.findings import ENVELOPE_SUCCESS, EnvelopeCurve, Findings, SuiteRow, SweepPoint
from phys2real.evaluation.grid import ENGINE_TITLES, Evaluation
from phys2real.evaluation.reports.failures import failure_sentences
from phys2real.evaluation.reports.listings import (
    ARRANGING_TIME,
    Listing,
    Row,
    correction_note,
    count_of,
    envelope_listing,
    interval_of,
    lead_method,
)
from phys2real.evaluation.statistics import (
    NOTABLE_TIME,
    Difference,
    KeyedOutcomes,
    Pairing,
    Result,
    TrialKey,
    differences,
    summarise,
)
from phys2real.evaluation.suite import SUITE_VERSION

ALIKE_SUCCESS = 0.05
"""Methods or runs are called alike in success only if the trials rule out a larger difference in the rate than this."""
ALIKE_TIME = 0.15
"""The same for the relative difference in time."""
MOST_NAMED = 5
"""A sentence names up to this many methods, runs or factors, and only counts them beyond that."""
COMPARISON_NOTE = (
    "Differences are tested trial by trial at the 5% level, over all objects and scenarios, with Bonferroni's "
    "correction for the number of comparisons: success by the sign test (McNemar's, for one scenario), and time by "
    f"the ratio of the means. A change in time of less than {NOTABLE_TIME:.0%} is not named. "
    "Trials that share a start count once."
)
"""The report's explanation of the tests behind the summary."""
_WORLDS = {
    "twin": "In the twin",
    "twin, logged failures": "From the logged failures",
    "default": "In the default world",
}


@dataclass(frozen=True)
class Summary:
    """How often the trials succeeded and whether the methods or runs differ, in sentences and in one listing."""

    text: str
    listing: Listing


@dataclass(frozen=True)
class _Contest:
    """Contenders, either methods or runs, that had the same trials. The others are compared with the `lead`."""

    noun: str
    """"method" or "run"."""
    lead: str
    evaluations: Mapping[str, Sequence[Evaluation]]
    results: Mapping[str, Result]
    """Each contender's statistics, over all objects and scenarios."""
    differences: Mapping[str, Difference]

    @classmethod
    def of(cls, noun: str, lead: str, entries: Mapping[str, tuple[Sequence[Evaluation], str]]) -> "_Contest":
        """`entries` holds each contender's evaluations and method, by its name."""
        trials: dict[str, KeyedOutcomes] = {name: _keyed_outcomes(*entry) for name, entry in entries.items()}
        results = {name: summarise("all", entries[name][1], list(own.values())) for name, own in trials.items()}
        others = {name: own for name, own in trials.items() if name != lead}
        evaluations = {name: entry[0] for name, entry in entries.items()}
        return cls(noun, lead, evaluations, results, differences(trials[lead], others))

    def scenarios(self, name: str) -> list[tuple[str, Result]]:
        """A contender's statistics for each object and scenario, under a name that tells them apart."""
        found = [
            (evaluation.run.obj.name, result)
            for evaluation in self.evaluations[name]
            for result in evaluation.results
            if result.method == self.results[name].method
        ]
        objects = [obj for obj, _ in found]
        if len(set(objects)) == 1:
            return [(result.scenario, result) for _, result in found]
        return [(obj if objects.count(obj) == 1 else f"{obj}, {result.scenario}", result) for obj, result in found]


def _keyed_outcomes(evaluations: Sequence[Evaluation], method: str) -> KeyedOutcomes:
    """Every outcome of the method in these evaluations, which are of one run on one engine."""
    return {
        TrialKey(str(evaluation.run.object_folder), scenario.name, evaluation.experiment.seed, number): outcome
        for evaluation in evaluations
        for scenario in evaluation.experiment.scenarios
        for number, outcome in enumerate(evaluation.outcomes.get((scenario.name, method), ()))
    }


def summary_of(findings: Findings) -> Summary:
    """Summarise the findings. The listing shows the suite, comparison, envelope or sweep if there is one."""
    first = findings.evaluations[0]
    on_engine = [each for each in findings.evaluations if each.experiment.engine == first.experiment.engine]
    by_run: dict[str, list[Evaluation]] = {}
    for evaluation in on_engine:
        by_run.setdefault(evaluation.label, []).append(evaluation)
    methods = _between_methods(by_run[first.label])
    lead = methods.lead
    where = _where(findings, by_run[first.label])

    if len(by_run) > 1:
        runs = _Contest.of("run", first.label, {label: (own, lead) for label, own in by_run.items()})
        sentences = [f"With the method {lead}, the run {_successes(runs, where)}", *_verdicts(runs)]
        sentences += failure_sentences(runs.results.values(), runs.noun)
        if verdicts := " ".join(_verdicts(methods)):
            sentences.append(f"Within the run {first.label}, {verdicts[0].lower()}{verdicts[1:]}")
        return Summary(" ".join(sentences), _contest_listing(runs))

    sentences = [f"The method {_successes(methods, where)}", *_verdicts(methods)]
    sentences += failure_sentences(methods.results.values(), methods.noun)
    listing = _suite_listing(findings.suite) if findings.suite else _contest_listing(methods)
    if on_franka := [each for each in findings.evaluations if each not in on_engine]:
        franka = _between_methods(on_franka)
        sentences.append(f"On the simulated Franka in Isaac Lab, {_successes(franka, 'trials')}")
    if findings.sweep:
        sentences.append(_sweep_sentence(findings.sweep, lead))
        listing = _sweep_listing(findings.sweep)
    if findings.envelope:
        sentences.append(_envelope_sentence(findings.envelope))
        listing = envelope_listing(findings.envelope)
    if findings.comparison:
        sentences += _comparison_sentences(findings.comparison)
        listing = _comparison_listing(findings)
    return Summary(" ".join(sentences), listing)


def _between_methods(evaluations: Sequence[Evaluation]) -> _Contest:
    names = list(dict.fromkeys(method for evaluation in evaluations for method in evaluation.methods))
    lead = lead_method(names)
    return _Contest.of("method", lead, {name: (evaluations, name) for name in dict.fromkeys([lead, *names])})


def _where(findings: Findings, evaluations: Sequence[Evaluation]) -> str:
    """The words that follow the number of trials in the first sentence, such as "simulated trials with tblock"."""
    first = evaluations[0]
    engine = "" if first.experiment.engine == "planar" else f" {ENGINE_TITLES[first.experiment.engine]}"
    if findings.suite:
        return f"simulated trials of the suite{engine}"
    pushed = first.subject if len(evaluations) == 1 else counted(len(evaluations), "object")
    return f"simulated trials with {pushed}{engine}"


def _of(result: Result) -> str:
    return f"{result.successes:,} of {result.episodes:,}"


def _span(least: str, most: str) -> str:
    return least if least == most else f"{least} to {most}"


def _names(names: Sequence[str], noun: str) -> str:
    """Such as "the methods dr and vlm"."""
    return (
        counted(len(names), noun) if len(names) > MOST_NAMED else f"the {noun}{'s' * (len(names) > 1)} {listed(names)}"
    )


def _sentence(*clauses: str) -> str:
    text = ", and ".join(clauses)
    return f"{text[0].upper()}{text[1:]}."


def _successes(contest: _Contest, trials: str) -> str:
    """The success counts, as the rest of a sentence that begins with "The method" or "the run"."""
    lead = contest.results[contest.lead]
    others = {name: result for name, result in contest.results.items() if name != contest.lead}
    text = f"{contest.lead} succeeded in {_of(lead)} {trials}"
    if len(others) == 1:
        ((name, other),) = others.items()
        count = f"{other.successes:,}" if other.episodes == lead.episodes else _of(other)
        return f"{text}, and the {contest.noun} {name} in {count}."
    if not others:
        return f"{text}."
    if all(other.episodes == lead.episodes for other in others.values()):
        counts = [other.successes for other in others.values()]
        span = _span(f"{min(counts):,}", f"{max(counts):,}")
    else:
        rates = [other.success_rate for other in others.values()]
        span = f"{_span(f'{min(rates):.1%}', f'{max(rates):.1%}')} of its trials"
    return f"{text}, and each of the {len(others)} other {contest.noun}s in {span}."


def _verdicts(contest: _Contest) -> Iterator[str]:
    """Sentences on whether the contenders differ: in success, in time, and in what the trials cannot tell."""
    found = contest.differences
    if not found or not any(result.successes for result in contest.results.values()):
        return
    noun = contest.noun
    lead = contest.lead
    on_success = [
        f"{_names(names, noun)} succeeded {word} often than {lead}"
        for sign, word in ((-1, "less"), (1, "more"))
        if (names := [name for name, each in found.items() if each.success == sign])
    ]
    on_time = []
    for sign, word in ((1, "more"), (-1, "less")):
        if changes := {name: abs(each.time_change) for name, each in found.items() if sign * each.time_change > 0}:
            span = _span(f"{min(changes.values()):.0%}", f"{max(changes.values()):.0%}")
            on_time.append(f"{_names(list(changes), noun)} took {span} {word} time than {lead}")
    success_bound = max(each.success_bound for each in found.values())
    results = contest.results.values()
    # A trial that never arrives counts with the time limit, so methods that mostly fail seem alike in time.
    mostly_failed = 2 * sum(result.successes for result in results) < sum(result.episodes for result in results)
    time_bound = math.inf if mostly_failed else max(each.time_bound for each in found.values())
    differs = f"none differs from {lead} by more than"
    if len(found) == 1:
        differs = f"{next(iter(found))} differs from {lead} by at most"
    too_few = f"There are too few trials to tell whether the {noun}s differ"
    if not (on_success or on_time or success_bound <= ALIKE_SUCCESS or time_bound <= ALIKE_TIME):
        yield f"{too_few}."
        return
    if on_success:
        yield _sentence(*on_success)
    elif success_bound <= ALIKE_SUCCESS:
        points = counted(math.ceil(100 * success_bound), "percentage point")
        yield f"The {noun}s are alike in success: {differs} {points}."
    else:
        yield f"{too_few} in success."
    if on_time:
        yield _sentence(*on_time)
    elif time_bound <= ALIKE_TIME:
        yield f"In time to the goal, {differs} {max(math.ceil(100 * time_bound), 1)}%."
    elif mostly_failed:
        yield "Most trials failed, so their times say little."
    else:
        yield f"{too_few} in time."


def _in_words(difference: Difference) -> str:
    change = difference.time_change
    parts = [
        {1: "succeeds more", -1: "fails more", 0: ""}[difference.success],
        f"{abs(change):.0%} {'more' if change > 0 else 'less'} time" if change else "",
    ]
    return ", ".join(filter(None, parts)) or "no clear difference"


def _scenarios_note(contest: _Contest, has_worst: bool) -> str:
    """Sentences on how the lead's trials divide among the objects and scenarios. It is empty if there is only one."""
    scenarios = contest.scenarios(contest.lead)
    if len(scenarios) == 1:
        return ""
    objects = len(contest.evaluations[contest.lead])
    if objects == 1:
        names = _names([name for name, _ in scenarios], "scenario")
        where = f"in each of {names}, which differ in the centre of mass or its prior"
    elif objects == len(scenarios):
        where = f"with each of {objects} objects"
    else:
        where = f"in each of {len(scenarios)} scenarios (an object with one centre of mass and prior)"
    note = f" Each {contest.noun} had {counted(scenarios[0][1].episodes, 'trial')} {where}."
    return f"{note} Worst scenario: the one with the fewest successes." if has_worst else note


def _contest_listing(contest: _Contest) -> Listing:
    has_scenarios = len(contest.scenarios(contest.lead)) > 1 and any(each.failures for each in contest.results.values())
    rows: list[Row] = []
    for name, result in contest.results.items():
        row = [name, count_of(result), interval_of(result.success_interval, 0), f"{result.time:.1f} s"]
        if has_scenarios:
            scenario, worst = min(contest.scenarios(name), key=lambda pair: pair[1].success_rate)
            row.append(f"{scenario} {count_of(worst)}" if result.failures else "")
        if contest.differences:
            row.append(_in_words(contest.differences[name]) if name in contest.differences else "")
        rows.append(tuple(row))
    columns = [contest.noun.capitalize(), "Success", "95% interval", "Mean time"]
    columns += ["Worst scenario"] * has_scenarios + [f"Compared with {contest.lead}"] * bool(contest.differences)
    tolerance = contest.evaluations[contest.lead][0].run.settings.tolerances.describe("success")
    legend = f"A success ends within {tolerance} of the goal. Time runs until the first arrival, or to the time limit."
    if contest.evaluations[contest.lead][0].objects:
        legend = f"A success ends with every object within {tolerance} of its goal, or in its region. {ARRANGING_TIME}"
    return Listing(tuple(columns), rows, legend=legend + _scenarios_note(contest, has_scenarios))


def _suite_listing(rows: Sequence[SuiteRow]) -> Listing:
    methods = list(dict.fromkeys(row.method for row in rows))
    by_task: dict[str, list[str]] = {}
    for row in rows:
        by_task.setdefault(row.task, []).append("n/a" if row.result is None else str(row.result.successes))
    trials = max(row.result.episodes for row in rows if row.result is not None)
    untried = [task for task, cells in by_task.items() if set(cells) == {"n/a"}]
    sentences = []
    if any("n/a" in cells for task, cells in by_task.items() if task not in untried):
        sentences.append("n/a: the run was not trained to push those objects with that method.")
    if untried:
        sentences.append(f"These tasks have objects that the run was not trained to push: {'; '.join(untried)}.")
    return Listing(
        ("Task", *methods),
        [(task, *cells) for task, cells in by_task.items() if task not in untried],
        title=f"Successes in {counted(trials, 'trial')} of each task of suite {SUITE_VERSION}",
        legend=" ".join(sentences),
    )


def _setting(point: SweepPoint) -> str:
    return f"{point.factor.name} {point.factor.scale * point.value:g} {point.factor.unit}"


def _over_scenarios(evaluation: Evaluation, method: str) -> Result:
    return summarise("all", method, evaluation.outcomes_of(method))


def _sweep_sentence(points: Sequence[SweepPoint], method: str) -> str:
    results = [(point, _over_scenarios(point.evaluation, method)) for point in points]
    point, worst = min(results, key=lambda pair: pair[1].successes)
    if not worst.failures:
        return f"In the sweep, {method} succeeded in every trial at every setting."
    return f"In the sweep, {method} did worst at {_setting(point)}, with {_of(worst)}."


def _sweep_listing(points: Sequence[SweepPoint]) -> Listing:
    methods = points[0].evaluation.methods
    results = [[_over_scenarios(point.evaluation, method) for method in methods] for point in points]
    return Listing(
        ("Setting", *methods),
        [(_setting(point), *(str(each.successes) for each in row)) for point, row in zip(points, results, strict=True)],
        title=f"Successes in {counted(results[0][0].episodes, 'trial')} at each setting of the sweep",
    )


def _envelope_sentence(curves: Sequence[EnvelopeCurve]) -> str:
    method = curves[0].results[0].method
    weak = [
        curve.factor.name
        for curve in curves
        if any(
            curve.factor.trained[0] <= value <= curve.factor.trained[1] and result.success_rate < ENVELOPE_SUCCESS
            for value, result in zip(curve.factor.values, curve.results, strict=True)
        )
    ]
    factors = counted(len(curves), "factor")
    if not weak:
        return f"Within the trained ranges of all {factors}, {method} succeeded in at least {ENVELOPE_SUCCESS:.0%}."
    named = f": {listed(weak)}" * (len(weak) <= MOST_NAMED)
    return f"Within the trained ranges, {method} fell below {ENVELOPE_SUCCESS:.0%} for {len(weak)} of {factors}{named}."


def _comparison_sentences(comparison: Mapping[str, Pairing]) -> Iterator[str]:
    verdicts = {"better": "an improvement", "REGRESSION": "a regression"}
    for world, pairing in comparison.items():
        verdict = verdicts.get(pairing.verdict, "no clear change in success")
        yield (
            f"{_WORLDS[world]}, the new run succeeded in {_of(pairing.new)} and the old run in "
            f"{pairing.old.successes:,}: {verdict}."
        )


def _comparison_listing(findings: Findings) -> Listing:
    def row(world: str, pairing: Pairing) -> Row:
        times = (f"{each.time:.1f} s" for each in (pairing.old, pairing.new))
        return world, count_of(pairing.old), count_of(pairing.new), *times, pairing.verdict

    return Listing(
        ("World", "Old success", "New success", "Old time", "New time", "Verdict"),
        [row(*each) for each in findings.comparison.items()],
        title="The new run and the one that it came from, on the same trials",
        legend=correction_note(findings),
    )
