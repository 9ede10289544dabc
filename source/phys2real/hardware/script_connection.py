"""Opens the `Robot` of a user's own script: reads the objects given to `phys2real.connect`, and sets the table."""

import os
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

from phys2real.control.registry import require_method
from phys2real.core.belief import Belief
from phys2real.core.episode import MAX_OBJECTS
from phys2real.core.errors import InputError
from phys2real.core.files import output_folder
from phys2real.core.terminal import note
from phys2real.core.text import one_line
from phys2real.geometry.poses import Pose
from phys2real.hardware.connection_plan import Workcell, plan_connection
from phys2real.hardware.deployment_options import NOMINAL_MASS, ConnectOptions
from phys2real.hardware.robot import Robot
from phys2real.hardware.simulated_cell.setups import table_setup
from phys2real.objects.model import CAMERA_PICTURE, find_object, load_object
from phys2real.runs.compatibility import departures
from phys2real.task.goals import read_table_pose
from phys2real.task.objects import MAX_NAME_LENGTH


def open_robot(options: ConnectOptions, out: Path | None) -> Robot:
    """Check the options, connect, and make the folder of logs at `out`, or by default under deployments/."""
    workcell = Workcell.open(options, options.pusher)
    _check_against_cell(options, workcell)
    with ExitStack() as resources:
        scratch = Path(resources.enter_context(tempfile.TemporaryDirectory()))
        listed = workcell.run.protocol.objects
        known = _given_objects(options.objects) or {each.name: find_object(each.object) for each in listed}
        on_table = options.on_table or (workcell.run.protocol.object_starts(0) if workcell.is_simulated else {})
        folders, starts = _read_table(on_table, known, scratch, options.mass or NOMINAL_MASS)
        if not workcell.cell.has_depth_camera:
            known = _with_markers(workcell, known, folders)
        elif not (known or workcell.run.info.takes_any_object):
            known = {workcell.run.obj.name: workcell.run.object_folder}
        listed_priors = {each.name: Path(each.prior) for each in listed if each.prior and each.name in known}
        priors = {**listed_priors, **_given_priors(options.priors or {}, known)}
        runs = {name: workcell.run.with_object(folder) for name, folder in known.items()}
        models = {name: workcell.known_object(run, priors.get(name)) for name, run in runs.items()}

        learns = workcell.cell.has_depth_camera and workcell.run.info.takes_any_object
        points = {
            name: starts[name][:2] for name in known if name in starts and [*known.values()].count(known[name]) > 1
        }
        plan = plan_connection(workcell, models, folders, points, takes_all=learns)
        keeps_learning = require_method(workcell.method, workcell.run).accumulates
        plan = replace(plan, deployment=plan.deployment.model_copy(update={"keep_learning": keeps_learning}))
        setup = None
        if workcell.is_simulated:
            objects = {name: load_object(folder) for name, folder in folders.items()}
            setup = table_setup(plan.deployment.cell, objects, starts, options.seed, plan.flaws)
        for departure in dict.fromkeys(each for run in runs.values() for each in departures(run)):
            note(f"Warning: {departure}")
        folder = resources.enter_context(output_folder(out, "deployments", workcell.run.name))
        robot = Robot(plan, folder, resources=resources.pop_all())
    with ExitStack() as on_failure:
        on_failure.enter_context(robot)
        if robot.simulator is not None and setup is not None:
            robot.simulator.stage(replace(setup, fault=options.fault))
        robot.inventory.open_folder()
        if (operator := robot.session.operator) is not None:
            pictures = f"Check the outlines in {folder / 'objects' / '*' / CAMERA_PICTURE}. " * learns
            operator.instructions = f"{pictures}Any object may be pushed, at any call. {operator.instructions}"
        on_failure.pop_all()
    return robot


def _check_against_cell(options: ConnectOptions, workcell: Workcell) -> None:
    if options.record_frames and not workcell.cell.has_depth_camera:
        raise InputError('record_frames is for a depth camera. Give tracker="depth", or leave it out.')
    for keyword, value in {"on_table": options.on_table, "fault": options.fault, "plant": options.plant}.items():
        if value and not workcell.is_simulated:
            raise InputError(f'{keyword} is for the robot "sim" only. Leave it out.')
    if workcell.is_simulated and not (options.on_table or workcell.run.protocol.objects):
        raise InputError('The simulated table is empty. Say what lies there, such as on_table={"hammer": (0.5, 0, 0)}.')
    for keyword, given in {"objects": options.objects, "on_table": options.on_table or ()}.items():
        if len(given) > MAX_OBJECTS:
            raise InputError(f"{keyword} lists {len(given):,} objects. Give at most {MAX_OBJECTS}.")


def _given_objects(objects: tuple[str, ...] | Mapping[Any, Any]) -> dict[str, Path]:
    """The folder of each object that the user gives, by name."""
    folders: dict[str, Path] = {}
    if not isinstance(objects, Mapping):
        for folder in map(find_object, objects):
            folders[_free_name(load_object(folder).name, folders)] = folder
        return folders
    for name, given in objects.items():
        if not (isinstance(name, str) and 0 < len(name) <= MAX_NAME_LENGTH and one_line(name).strip() == name):
            raise InputError(
                f"{name!r:.80} is no name for an object. Give 1 to {MAX_NAME_LENGTH} characters on one line."
            )
        folders[name] = find_object(_as_text(given, "objects"))
    return folders


def _read_table(
    on_table: Mapping[Any, Any], known: Mapping[str, Path], scratch: Path, mass: float
) -> tuple[dict[str, Path], dict[str, Pose]]:
    """The folder and the pose of each object on the simulated table, by name.

    A mesh file is imported into `scratch`, with this mass [kg].
    """
    folders: dict[str, Path] = {}
    starts: dict[str, Pose] = {}
    for key, pose in on_table.items():
        given = _as_text(key, "on_table")
        start = read_table_pose(pose, f"The pose of {given:.80}")
        if given in known and given not in folders:
            name, folder = given, known[given]
        else:
            is_mesh = Path(given).is_file()
            folder = _imported(Path(given), scratch / str(len(folders)), mass) if is_mesh else find_object(given)
            same = (name for name, each in known.items() if name not in folders and each.samefile(folder))
            name = next(same, None) or _free_name(load_object(folder).name, {**known, **folders})
        folders[name], starts[name] = folder, start
    return folders, starts


def _imported(mesh: Path, folder: Path, mass: float) -> Path:
    from phys2real.objects.importing.pipeline import import_mesh

    folder.mkdir()
    import_mesh(mesh, folder, one_line(mesh.stem)[:MAX_NAME_LENGTH], mass)
    return folder


def _with_markers(workcell: Workcell, known: dict[str, Path], on_table: dict[str, Path]) -> dict[str, Path]:
    """The objects of a marker tracker. In the simulated cell, these are all that lie on the table."""
    if workcell.is_simulated:
        if absent := [name for name in known if name not in on_table]:
            raise InputError(f"{absent[0]} is in objects, but not in on_table. Give its pose there, or leave it out.")
        return on_table
    if not known and workcell.run.info.takes_any_object:
        raise InputError(
            'A marker tracker must be told the objects. Give their folders as objects, or tracker="depth".'
        )
    return known or {workcell.run.obj.name: workcell.run.object_folder}


def _given_priors(priors: Mapping[Any, Any], known: Mapping[str, Path]) -> dict[str, Belief | Path]:
    for name in priors:
        if name not in known:
            names = ", ".join(known) or "none"
            raise InputError(
                f"There is a prior for {name!r:.80}, but no such object has a mesh. Those that do: {names}."
            )
    return {
        name: prior if isinstance(prior, Belief) else Path(_as_text(prior, "priors")) for name, prior in priors.items()
    }


def _as_text(given: object, keyword: str) -> str:
    if not isinstance(given, str | os.PathLike):
        raise InputError(f"{keyword} holds {given!r:.80} in place of a name or a path. See help(phys2real.connect).")
    return os.fsdecode(given)


def _free_name(name: str, taken: Mapping[str, object]) -> str:
    """The name, or if it is taken, the first free one of NAME-2, NAME-3 and so on."""
    names = (name if number == 1 else f"{name}-{number}" for number in count(1))
    return next(each for each in names if each not in taken)
