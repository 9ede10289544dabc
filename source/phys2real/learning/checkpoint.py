"""Checkpoints: rsl-rl's own keys, so that `isaaclab play` takes them, but written whole and never unpickled."""

import io
import zipfile
from pathlib import Path
from typing import Any

import torch

from phys2real.core.errors import InputError
from phys2real.core.files import write_whole

FORMAT_VERSION = 2
"""Format 1 has no `FrameRule`. `MirrorMLP` makes one up as it loads."""


def write_checkpoint(path: Path, content: dict[str, Any]) -> None:
    buffer = io.BytesIO()
    torch.save({**content, "format_version": FORMAT_VERSION}, buffer)
    path.parent.mkdir(exist_ok=True)  # a bucket keeps no empty folder
    write_whole(path, buffer.getvalue())


def read_checkpoint(path: Path) -> dict[str, Any]:
    """A checkpoint of a run. Beside rsl-rl's weights it has `iter`, the iterations done, and the curve `success`.

    It is read to the CPU, so that no fault of a GPU can pass for damage to the file.
    """
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():  # torch does not verify the checksums itself
                raise ValueError("bad checksum")
        content = torch.load(path, weights_only=True, map_location="cpu")
        if not {"format_version", "iter", "success"} <= content.keys():
            raise ValueError("missing keys")
    except (MemoryError, PermissionError):
        raise
    except Exception:  # torch reports a bad file through many kinds of exception
        raise InputError(
            f"{path} is missing or damaged. Restore it from a copy, or delete it and --resume to repeat its phase."
        ) from None
    if content["format_version"] > FORMAT_VERSION:
        raise InputError(f"{path} comes from a newer release. Upgrade phys2real.")
    return content
