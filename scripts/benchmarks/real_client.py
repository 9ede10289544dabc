"""Push household objects through the arm's real client, in the simulated cell with a marker tracker."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import tyro

from benchmarks.any_object.held_out import import_household
from benchmarks.tables_of_results import SEED, Rows, markdown, rate
from phys2real import deploy
from phys2real.core.terminal import note
from phys2real.hardware.records import TrialRecord

OBJECTS = {
    "rod": ("book", "can_opener", "mouse", "magnifying_glass"),
    "hand": ("c_clamp", "candy_bar", "dvd_case", "hard_drive"),
}
"""The household objects that each kind of pusher pushes."""
LIKELY_TO_TOPPLE = ("can_opener",)
"""`deploy` refuses these without --push-anyway."""


def push(object_folder: Path, pusher: str, trials: int, seed: int) -> list[TrialRecord]:
    """Rehearse the standard trial with the run `any`.

    Args:
        object_folder: The object to push.
        pusher: The kind of pusher: rod or hand.
        trials: The number of trials.
        seed: Seeds the physical parameters and the tracker's noise.
    """
    with TemporaryDirectory() as scratch:
        task = Path(scratch, "task.toml")
        task.write_text(f'[pusher]\nkind = "{pusher}"\n')
        result = deploy(
            "any",
            "sim",
            object=str(object_folder),
            task=task,
            trials=trials,
            seed=seed,
            push_anyway=object_folder.name in LIKELY_TO_TOPPLE,
            out=Path(scratch, "trials"),
        )
    note(f"{object_folder.name}: {result.summary}")
    return [trial for trial in result.trials if isinstance(trial, TrialRecord)]


def real_client_table(
    data: Path, work: Path, objects: Mapping[str, Sequence[str]] = OBJECTS, trials: int = 2, seed: int = SEED
) -> Rows:
    """The successes with each kind of pusher and with all, and how the other trials ended.

    Args:
        data: The folder that holds household/.
        work: Where the imported objects are kept.
        objects: The names of the household meshes that each kind of pusher pushes.
        trials: How many trials each object gets.
        seed: Seeds the physical parameters and the tracker's noise.
    """
    import_household(data / "household", work / "objects")
    records = {
        pusher: [trial for name in names for trial in push(work / "objects" / name, pusher, trials, seed)]
        for pusher, names in objects.items()
    }
    records["all"] = [trial for group in records.values() for trial in group]
    rows = [["Pusher", "Goals reached", "Tight", "Failures"]]
    for pusher, group in records.items():
        stops = Counter(trial.stop for trial in group if not trial.success)
        failures = ", ".join(f"{count} `{stop}`" for stop, count in stops.most_common())
        successes = sum(trial.success for trial in group)
        tight = sum(trial.tight for trial in group)
        rows.append([pusher.capitalize(), rate(successes, len(group)), str(tight), failures or "none"])
    return rows


def main(data: Path, /, folder: Path = Path("held-out"), trials: int = 2, seed: int = SEED) -> None:
    """Print the table. Every trial is simulated.

    Args:
        data: A folder that holds household/, with STL meshes.
        folder: Where the objects are imported, and kept for the next time.
        trials: How many trials each object gets.
        seed: Seeds the physical parameters and the tracker's noise.
    """
    print(markdown(real_client_table(data, folder, trials=trials, seed=seed)))


def cli(arguments: list[str], program: str) -> int:
    tyro.cli(main, args=arguments, prog=program)
    return 0
