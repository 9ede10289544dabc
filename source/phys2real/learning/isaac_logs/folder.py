"""A log folder of `isaaclab train`: its two configs and its checkpoint."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from phys2real.core.errors import InputError
from phys2real.core.files import MAX_TEXT_BYTES
from phys2real.runs.run import ISAAC_LAB_CONFIG

_AGENT_CONFIG = "params/agent.yaml"
_CHECKPOINT = re.compile(r"model(?:_(\d+)(?:_steps)?)?\.(pt|zip)")


class _DataLoader(yaml.SafeLoader):
    """Isaac Lab tags its tuples, slices and so on as Python objects. Tuples are read, and the rest are left out."""


_DataLoader.add_constructor("tag:yaml.org,2002:python/tuple", lambda loader, node: loader.construct_sequence(node))
_DataLoader.add_multi_constructor("tag:yaml.org,2002:python/", lambda loader, suffix, node: None)


@dataclass(frozen=True)
class LogFolder:
    path: Path
    env: dict[str, Any]
    agent: dict[str, Any]
    checkpoint: Path

    @classmethod
    def open(cls, given: Path) -> "LogFolder":
        """A log folder, with its latest checkpoint; or one checkpoint in such a folder."""
        folder = given.parent if given.is_file() else given
        if not (folder / ISAAC_LAB_CONFIG).is_file():
            inner = sorted(path.parents[1] for path in folder.glob(f"*/{ISAAC_LAB_CONFIG}"))
            example = inner[-1] if inner else "logs/rsl_rl/EXPERIMENT/DATE"
            raise InputError(
                f"{given} is not a log of `isaaclab train`: it has no {ISAAC_LAB_CONFIG}. "
                f"Give a folder such as {example}."
            )
        env = _read_yaml(folder / ISAAC_LAB_CONFIG)
        if not {"object", "task", "com_noise"} <= env.keys():
            raise InputError(f"{given} is the log of another task. Give one of a Phys2Real task.")
        checkpoint = given if given.is_file() else _latest_checkpoint(folder)
        return cls(folder, env, _read_yaml(folder / _AGENT_CONFIG), checkpoint)

    @property
    def is_sb3(self) -> bool:
        return self.checkpoint.suffix == ".zip"


def _read_yaml(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_TEXT_BYTES:
            raise ValueError("it is too large")
        content = yaml.load(path.read_bytes(), _DataLoader)
        if not isinstance(content, dict):
            raise ValueError("it holds no settings")
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        raise InputError(f"Cannot read {path} ({error}). Restore it from a copy.") from None
    return content


def _latest_checkpoint(folder: Path) -> Path:
    """Stable-Baselines3's last one has no number."""
    numbers = {}
    for path in folder.iterdir():
        if found := _CHECKPOINT.fullmatch(path.name):
            numbers[path] = float(found[1] or "inf")
    if not numbers:
        raise InputError(
            f"{folder} holds no checkpoint of rsl-rl or Stable-Baselines3. Train with one of them until it has saved."
        )
    return max(numbers, key=numbers.__getitem__)
