"""Putting an object in each environment: the same one, one of several, or a generated shape."""

import atexit
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import trimesh
from isaaclab.sim import MultiUsdFileCfg
from numpy.typing import NDArray

from phys2real.core.errors import InputError
from phys2real.objects.model import USD_FILE, PushObject, outline_digest, read_colliders
from phys2real.objects.prism import prism_cells, prism_pieces
from phys2real.objects.shapes import GeneratedShapes, find_objects, load_objects
from phys2real.objects.usd import write_padded_usd
from phys2real.task.settings import TaskSettings, Variety


class Spawned(NamedTuple):
    """The objects that are dealt to the environments in turn."""

    objects: list[PushObject]
    colliders: list[int]
    """How many convex colliders each has, apart from padding."""


def spawn_objects(cfg: Any, settings: TaskSettings) -> Spawned:
    """Give the scene of an environment's config the objects that `cfg.object` names, and record them for `export`."""
    if not cfg.object:
        raise InputError("This task needs an object. Add env.object=FOLDER, with a folder from `phys2real import`.")
    folders = [folder.resolve() for folder in find_objects(cfg.object)]
    if len(folders) != 1 and settings.frame == "object":
        raise InputError("Several objects need the contact frame. Use the task Phys2Real-Push-Any-Franka.")
    if not folders:
        return _spawn_shapes(cfg, settings.variety or Variety())

    objects = load_objects(folders, cfg.scene.num_envs)
    digests = [outline_digest(obj) for obj in objects]
    if len(folders) == 1:
        cfg.outline = digests[0]
    else:
        cfg.object = [str(folder) for folder in folders]
        cfg.outline = digests
    return _spawn_folders(cfg.scene, objects[: cfg.scene.num_envs], folders[: cfg.scene.num_envs])


def dealt_in_turn(weights: NDArray[np.float64], num_envs: int) -> NDArray[np.int64]:
    """Isaac Lab's clone strategy that matches `PushTask`: the index (num_envs,) of each environment's object."""
    return np.arange(num_envs) % len(weights)


def _spawn_shapes(cfg: Any, variety: Variety) -> Spawned:
    for name, least in (("shape_count", 1), ("shape_seed", 0)):
        value = getattr(cfg, name)
        if not isinstance(value, int) or value < least:
            raise InputError(f"env.{name} is {value!r}. Give a whole number, of at least {least}.")
    objects = load_objects(GeneratedShapes(cfg.shape_seed, variety.size), min(cfg.shape_count, cfg.scene.num_envs))
    colliders_of = prism_cells if _wants_cells(cfg.scene) else prism_pieces
    return _spawn_padded(cfg.scene, objects, [colliders_of(obj) for obj in objects])


def _spawn_folders(scene: Any, objects: list[PushObject], folders: Sequence[Path]) -> Spawned:
    assets = [folder / USD_FILE for folder in folders]
    colliders = [read_colliders(asset) for asset in assets]
    if len(assets) == 1 or _wants_cells(scene):
        _use_assets(scene, assets)
        return Spawned(objects, [len(each) for each in colliders])
    hulls = [[trimesh.convex.convex_hull(corners) for corners in each] for each in colliders]
    return _spawn_padded(scene, objects, hulls)


def _spawn_padded(scene: Any, objects: list[PushObject], colliders: Sequence[Sequence[trimesh.Trimesh]]) -> Spawned:
    """Newton needs as many colliders in each environment, of the same types. The assets last as long as the process."""
    folder = tempfile.mkdtemp(prefix="phys2real-objects-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    counts = [len(each) for each in colliders]
    assets = [Path(folder, f"object_{index}.usda") for index in range(len(objects))]
    for asset, obj, pieces in zip(assets, objects, colliders, strict=True):
        write_padded_usd(asset, obj, pieces, max(counts))
    scene.object.spawn.variants = None
    _use_assets(scene, assets)
    return Spawned(objects, counts)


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
