"""A diagnosis as a page, and the same as JSON."""

from itertools import zip_longest
from pathlib import Path

from phys2real.core.files import write_json
from phys2real.core.pages import REPORT_FILE, write_page
from phys2real.core.text import counted, failures_shown
from phys2real.estimation.system_id.diagnosis import AttemptDiagnosis, Diagnosis
from phys2real.estimation.system_id.measurement import COLUMNS
from phys2real.evaluation.reports.overlay import LONGEST_DRAWN, overlay

DIAGNOSIS_FILE = "diagnosis.json"
MOST_DRAWN = 12


def _drawn(diagnosis: Diagnosis) -> list[AttemptDiagnosis]:
    """The trials to draw: failures before the rest, with the groups taking turns so that each cause is seen."""
    groups: dict[tuple[bool, str], list[AttemptDiagnosis]] = {}
    for trial in diagnosis.trials:
        if trial.analysis:
            groups.setdefault((trial.attempt.success is not False, trial.group), []).append(trial)
    in_turn = [trial for trials in zip_longest(*groups.values()) for trial in trials if trial]
    return sorted(in_turn, key=lambda trial: trial.attempt.success is not False)[:MOST_DRAWN]


def _sample_note(diagnosis: Diagnosis, drawn: list[AttemptDiagnosis]) -> str:
    """Sentences on which of the attempts are drawn."""
    attempts = len(diagnosis.trials)
    failed = len(diagnosis.failed)
    if not failed:
        return f"No attempt is known to have failed. The pictures show {len(drawn)} of {counted(attempts, 'attempt')}."
    failures_drawn = sum(trial.attempt.success is False for trial in drawn)
    note = failures_shown(failed, attempts, failures_drawn, "attempt")
    others = len(drawn) - failures_drawn
    return f"{note} Then come the other attempts: {others} of {attempts - failed}." if others else note


def write_report(folder: Path, diagnosis: Diagnosis) -> None:
    """Write the page and the JSON file into `folder`, which exists."""
    pictures = [(trial, picture) for trial in _drawn(diagnosis) if (picture := overlay(trial, diagnosis.setup))]
    write_json(folder / DIAGNOSIS_FILE, diagnosis.to_json())
    write_page(
        folder / REPORT_FILE,
        "evaluation/reports/diagnosis.html.jinja",
        f"diagnosis of {diagnosis.setup.obj.name}",
        diagnosis=diagnosis,
        columns=COLUMNS,
        overlays=pictures,
        sample_note=_sample_note(diagnosis, [trial for trial, _ in pictures]),
        longest_drawn=LONGEST_DRAWN,
    )
