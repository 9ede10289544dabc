"""Fitting the scene to the task: the arm's pusher, the objects of each environment, and Newton's solver settings.

This module loads USD and SciPy, so configs must not import it.
"""

import atexit
import itertools
import math
import shutil
import statistics
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import shapely
import trimesh
from isaaclab.assets import AssetBaseCfg, RigidObjectCfg
from isaaclab.sim import MultiUsdFileCfg
from isaaclab_newton.physics import NewtonCfg
from numpy.typing import NDArray

from phys2real.core.errors import InputError
from phys2real.objects.cell_usd import write_franka_usd
from phys2real.objects.fr3 import pushing_posture
from phys2real.objects.model import USD_FILE, PushObject, outline_digest, read_colliders, require_usd
from phys2real.objects.prism import prism_cells, prism_pieces
from phys2real.objects.pusher import TIP_CLEARANCE, Pusher
from phys2real.objects.shapes import MOST_SHAPES, find_objects, generate_shapes, load_objects
from phys2real.objects.usd import new_asset, write_padded_usd
from phys2real.sim.world import SimulatedObject
from phys2real.task.settings import TaskSettings, Variety
from phys2real_tasks.settings import FRANKA_ASSET


def fit_robot(robot_cfg: Any, settings: TaskSettings) -> None:
    """Give the arm the task's pusher, unless the user has chosen another asset. Refuse a workspace beyond its reach."""
    pusher = settings.pusher
    edges = [(settings.workspace.inner, 0.0), (settings.workspace.outer, 0.0)]
    with np.errstate(invalid="ignore"):
        postures = pushing_posture(edges, TIP_CLEARANCE + pusher.length)
    if not np.isfinite(postures).all():
        raise InputError(
            f"The Franka cannot hold a {pusher.kind} of {pusher.length:g} m upright {settings.workspace.describe()}. "
            "Narrow the workspace."
        )
    if pusher != Pusher() and Path(robot_cfg.spawn.usd_path) == FRANKA_ASSET:
        robot_cfg.spawn.usd_path = str(_franka_with(pusher))


def _franka_with(pusher: Pusher) -> Path:
    """Write the arm's asset with this pusher, and return its path."""
    path = _temporary_folder() / FRANKA_ASSET.name
    write_franka_usd(path, pusher)
    return path


def _temporary_folder() -> Path:
    """A folder for generated assets, which is deleted when the process exits."""
    folder = tempfile.mkdtemp(prefix="phys2real-assets-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


class SpawnedObjects(NamedTuple):
    """The objects that are dealt to the environments in turn."""

    objects: list[PushObject]
    colliders: list[int]
    """How many convex colliders each has, apart from padding."""


def spawn_objects(cfg: Any, settings: TaskSettings) -> SpawnedObjects:
    """Add the objects that `cfg.object` names to the config's scene, and record their outlines for `export`."""
    if not cfg.object:
        raise InputError("This task needs an object. Add env.object=FOLDER, with a folder from `phys2real import`.")
    folders = [folder.resolve() for folder in find_objects(cfg.object)]
    if len(folders) != 1 and not settings.preset.takes_many_objects:
        raise InputError("Several objects need the contact frame. Use the task Phys2Real-Push-Any-Franka.")
    if not folders:
        return _spawn_shapes(cfg, settings.variety or Variety())

    objects = load_objects(folders, cfg.scene.num_envs, settings.pusher)
    digests = [outline_digest(obj) for obj in objects]
    if len(folders) == 1:
        cfg.outline = digests[0]
    else:
        cfg.object = [str(folder) for folder in folders]
        cfg.outline = digests
    return _spawn_folders(cfg.scene, objects[: cfg.scene.num_envs], folders[: cfg.scene.num_envs])


def dealt_in_turn(weights: NDArray[np.float64], num_envs: int) -> NDArray[np.int64]:
    """A clone strategy for Isaac Lab that matches `PushTask`: the index (num_envs,) of each environment's object."""
    return np.arange(num_envs) % len(weights)


def _spawn_shapes(cfg: Any, variety: Variety) -> SpawnedObjects:
    for name, least in (("shape_count", 1), ("shape_seed", 0)):
        value = getattr(cfg, name)
        if not isinstance(value, int) or value < least:
            raise InputError(f"env.{name} is {value!r}. Give a whole number, of at least {least}.")
    objects = generate_shapes(min(cfg.shape_count, cfg.scene.num_envs, MOST_SHAPES), cfg.shape_seed, variety.size)
    colliders_of = prism_cells if _wants_cells(cfg.scene) else prism_pieces
    return _spawn_padded(cfg.scene, objects, [colliders_of(obj) for obj in objects])


def _spawn_folders(scene: Any, objects: list[PushObject], folders: Sequence[Path]) -> SpawnedObjects:
    assets = [folder / USD_FILE for folder in folders]
    colliders = [read_colliders(asset) for asset in assets]
    if len(assets) == 1 or _wants_cells(scene):
        _use_assets(scene, assets)
        return SpawnedObjects(objects, [len(each) for each in colliders])
    return _spawn_padded(scene, objects, [list(map(trimesh.convex.convex_hull, each)) for each in colliders])


def _spawn_padded(
    scene: Any, objects: list[PushObject], colliders: Sequence[Sequence[trimesh.Trimesh]]
) -> SpawnedObjects:
    scene.object.spawn.variants = None
    _use_assets(scene, _write_padded(objects, colliders))
    return SpawnedObjects(objects, [len(each) for each in colliders])


def _write_padded(objects: Sequence[PushObject], colliders: Sequence[Sequence[trimesh.Trimesh]]) -> list[Path]:
    """Write assets that all have the same number of convex colliders, which Newton requires of its environments.

    An object with fewer than the others gets 1 mm cubes inside it, where nothing touches them.
    """
    folder = _temporary_folder()
    assets = [Path(folder, f"object_{index}.usda") for index in range(len(objects))]
    for asset, obj, pieces in zip(assets, objects, colliders, strict=True):
        write_padded_usd(asset, obj, pieces, max(map(len, colliders)))
    return assets


def _use_assets(scene: Any, assets: Sequence[Path]) -> None:
    if len(assets) == 1:
        scene.object.spawn.usd_path = str(assets[0])
        return
    options = {name: value for name, value in vars(scene.object.spawn).items() if name not in ("func", "usd_path")}
    scene.object.spawn = MultiUsdFileCfg(usd_path=[str(asset) for asset in assets], **options)
    scene.clone_cfg.clone_strategy = dealt_in_turn


def _wants_cells(scene: Any) -> bool:
    """Whether the back end is PhysX, whose presets choose the small colliders."""
    return scene.object.spawn.variants == {"colliders": "cells"}


def spawn_trial_objects(scene: Any, trials: Sequence[Sequence[SimulatedObject]]) -> tuple[list[str], SpawnedObjects]:
    """Replace the scene's object by the m objects of each trial, with one environment for each trial.

    Returns:
        The m names that the objects have in the scene, and the first trial's objects, then the second's, and so on.
    """
    names = [f"object{index}" for index in range(len(trials[0]))]
    by_place = [_assets_of(objects) for objects in zip(*trials, strict=True)]
    by_trial = list(zip(*by_place, strict=True))
    # One asset holds all of a trial's objects, because Isaac Lab would plan every combination of separate assets.
    folder = _temporary_folder()
    paths = {assets: folder / f"objects_{index}.usda" for index, assets in enumerate(dict.fromkeys(by_trial))}
    for assets, path in paths.items():
        with new_asset(path, "Objects") as root:
            for name, asset in zip(names, assets, strict=True):
                body = root.GetStage().DefinePrim(root.GetPath().AppendChild(name))
                body.GetReferences().AddReference(str(asset.path))

    choices = np.array([list(paths).index(assets) for assets in by_trial])
    scene.num_envs = len(trials)
    scene.clone_cfg.clone_strategy = lambda weights, num_envs: choices
    scene.object = None
    spawn = MultiUsdFileCfg(usd_path=list(map(str, paths.values())))
    scene.objects = AssetBaseCfg(prim_path="{ENV_REGEX_NS}/Objects", spawn=spawn)
    for name in names:
        setattr(scene, name, RigidObjectCfg(prim_path=f"{{ENV_REGEX_NS}}/Objects/{name}"))
    colliders = [asset.colliders for assets in by_trial for asset in assets]
    return names, SpawnedObjects([each.obj for objects in trials for each in objects], colliders)


class _Asset(NamedTuple):
    path: Path
    colliders: int


def _assets_of(objects: Sequence[SimulatedObject]) -> list[_Asset]:
    """An asset for each of the objects that have the same place in their trials' lists."""
    distinct = {each.shape_key: each for each in objects}
    hulls = [_hulls_of(each) for each in distinct.values()]
    if len(distinct) == 1 and objects[0].folder is not None:
        paths = [objects[0].folder.resolve() / USD_FILE]
    else:
        paths = _write_padded([each.obj for each in distinct.values()], hulls)
    assets = {key: _Asset(path, len(pieces)) for key, path, pieces in zip(distinct, paths, hulls, strict=True)}
    return [assets[each.shape_key] for each in objects]


def _hulls_of(simulated: SimulatedObject) -> list[trimesh.Trimesh]:
    if simulated.folder is None:
        return prism_pieces(simulated.obj)
    require_usd(simulated.folder)
    return list(map(trimesh.convex.convex_hull, read_colliders(simulated.folder / USD_FILE)))


CONTACTS_PER_COLLIDER = 5
COLLIDERS_AT_ROD = 2
"""Every collider touches the table. At a seam or in a corner, this many also touch the pusher."""
ROWS_PER_CONTACT = 4
SUBSTEPS = 4
MIN_CENTROID_HEIGHT = 0.0125
"""An object whose centroid is lower than this counts as thin [m]."""
MIN_STANCE = 2.0
"""An object rocks if its support's edge is closer to the centroid than this many of the centroid's heights."""


def _needs_stiff_contacts(obj: PushObject, colliders: int) -> bool:
    """Whether an object needs substeps, which take about three times as long to simulate.

    A contact takes two steps to resist, so at 50 Hz the pusher sinks in by millimetres. That does not affect a broad,
    low object. But the pusher climbs onto a thin one, and one that rocks is thrown off the table. An object with a
    single collider rocks whatever its shape, because it has too few contacts with the table.
    """
    *below, height = obj.centroid
    stance = shapely.Polygon(obj.support).convex_hull.exterior.distance(shapely.Point(below)) / height
    return colliders == 1 or height < MIN_CENTROID_HEIGHT or stance < MIN_STANCE


def fit_solver(
    newton: NewtonCfg, dt: float, objects: Sequence[PushObject], colliders: Sequence[int], objects_per_env: int = 1
) -> None:
    """Size the solver's buffers for the objects' contacts, and add substeps if any object needs them.

    Two in five generated shapes need substeps. A setting that is already high enough is not changed.

    Args:
        newton: The config to change.
        dt: The physics step [s].
        objects: The objects in the scene.
        colliders: The number of convex colliders of each.
        objects_per_env: How many of the objects, one after another, share an environment.
    """
    solver = newton.solver_cfg
    # The solver drops contacts that do not fit. Environments share the contact buffer, but not the constraint rows.
    environments = itertools.batched(colliders, objects_per_env)
    contacts = [CONTACTS_PER_COLLIDER * (sum(counts) + COLLIDERS_AT_ROD * len(counts)) for counts in environments]
    solver.nconmax = max(solver.nconmax, math.ceil(statistics.mean(contacts)))
    solver.njmax = max(solver.njmax, ROWS_PER_CONTACT * (max(solver.nconmax, *contacts) + 1))

    if any(map(_needs_stiff_contacts, objects, colliders)):
        use_substeps(newton, dt, SUBSTEPS)


def use_substeps(newton: NewtonCfg, dt: float, substeps: int) -> None:
    """Split each physics step into substeps, with contacts as stiff as those allow.

    Args:
        newton: The config to change, unless it already has that many substeps.
        dt: The physics step [s].
        substeps: The number of substeps.
    """
    contact = newton.default_shape_cfg
    if newton.num_substeps < substeps:
        newton.num_substeps = substeps
        newton.collision_decimation = 1
        contact.kd = max(contact.kd, substeps / dt)
        contact.ke = contact.kd**2 / 4  # critically damped
