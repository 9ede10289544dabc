"""Keeping some of an evaluation's trials for `view`, with a copy of each object."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from phys2real.core.files import write_record
from phys2real.core.logs.writing import write_episode
from phys2real.evaluation.evaluation import EXAMPLE_TRIAL, Evaluation
from phys2real.evaluation.records import Recorder, log_name
from phys2real.objects.model import copy_object
from phys2real.runs.replay_list import REPLAYS_FILE, ListedTrial, ReplayList, TrialGroup

REPLAYS_FOLDER = "replays"
MOST_RECORDED = 5000
"""Of the trials that `--record` wrote, about this many are listed too."""


def keep_replays(folder: Path, evaluations: Sequence[Evaluation], recorder: Recorder) -> None:
    """Write the episodes that the evaluations hold, and list them with those that the `recorder` has written."""
    share = MOST_RECORDED // max(len(recorder.folders), 1)
    first = evaluations[0]
    copies: dict[Path, Path] = {}
    groups = []
    has_cases = (
        any(len(each.cases) > 1 for each in evaluations) or len({each.cases[0].name for each in evaluations}) > 1
    )
    for number, evaluation in enumerate(evaluations, start=1):
        run = evaluation.run
        if run.object_folder not in copies:
            copies[run.object_folder] = Path(REPLAYS_FOLDER, f"object-{len(copies) + 1}")
            copy_object(run.object_folder, folder / copies[run.object_folder])
        trials = []
        for batch, ((case, method), outcomes) in enumerate(evaluation.outcomes.items(), start=1):
            example = min(EXAMPLE_TRIAL, len(outcomes) - 1)
            episodes = evaluation.failures[case, method] | evaluation.successes[case, method]
            episodes[example] = evaluation.examples[case, method]
            logs = recorder.folders.get((id(evaluation), case, method))
            indices = set(episodes)
            if logs is None:
                logs = folder / REPLAYS_FOLDER / f"{number}-{batch}"
                logs.mkdir()
                for index, episode in episodes.items():
                    shown = replace(episode, belief=None) if outcomes[index].final_com is None else episode
                    write_episode(logs / log_name(index + 1), shown, index + 1)
            else:
                indices.update(sorted(range(len(outcomes)), key=lambda index: outcomes[index].success)[:share])
            is_first = run.object_folder == first.run.object_folder and case == first.cases[0].name
            for index in sorted(indices):
                names = method, evaluation.label, run.obj.name, case * has_cases, f"trial {index + 1}"
                trial = ListedTrial(
                    title=", ".join(filter(None, names)),
                    log=str((logs / log_name(index + 1)).relative_to(folder)),
                    cause=outcomes[index].cause,
                    is_compared=is_first and index == example,
                    obstacles=tuple(evaluation.layouts[index]),
                )
                trials.append(trial)
        settings = run.settings
        copy = str(copies[run.object_folder])
        groups.append(
            TrialGroup(
                object=copy,
                pusher=settings.pusher,
                goal_yaw=settings.goal_yaw,
                trials=tuple(trials),
                table=settings.table,
            )
        )
    write_record(folder / REPLAYS_FILE, ReplayList(groups=tuple(groups)), indent=None)
