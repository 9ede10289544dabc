"""A diagnosis as a page, and the same as JSON."""

from itertools import zip_longest
from pathlib import Path

from phys2real.files import write_json
from phys2real.pages import REPORT_FILE, write_page
from phys2real.reports.overlay import overlay
from phys2real.twin.diagnosis import AttemptDiagnosis, Diagnosis
from phys2real.twin.measurement import COLUMNS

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


def write_report(folder: Path, diagnosis: Diagnosis) -> None:
    """Write the page and the JSON file into `folder`, which exists."""
    pictures = [(trial, overlay(trial, diagnosis.setup)) for trial in _drawn(diagnosis)]
    write_json(folder / DIAGNOSIS_FILE, diagnosis.to_json())
    write_page(
        folder / REPORT_FILE,
        "reports/diagnosis.html.jinja",
        f"diagnosis of {diagnosis.setup.name}",
        diagnosis=diagnosis,
        columns=COLUMNS,
        overlays=[(trial, picture) for trial, picture in pictures if picture],
    )
