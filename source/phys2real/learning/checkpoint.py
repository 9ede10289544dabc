"""Checkpoints: rsl-rl's own keys, so that `isaaclab play` takes them, but written whole and never unpickled."""

import io
import zipfile
from pathlib import Path
from typing import Any

import torch

from phys2real.errors import InputError
from phys2real.files import write_whole

FORMAT_VERSION = 1


def write_checkpoint(path: Path, content: dict[str, Any]) -> None:
    buffer = io.BytesIO()
    torch.save({**content, "format_version": FORMAT_VERSION}, buffer)
    write_whole(path, buffer.getvalue())


def read_checkpoint(path: Path, device: str = "cpu") -> dict[str, Any]:
    """A checkpoint of a run. Beside rsl-rl's weights it has `iter`, the iterations done, and the curve `success`."""
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():  # torch does not verify the checksums itself
                raise ValueError("bad checksum")
        content = torch.load(path, weights_only=True, map_location=device)
        if not {"format_version", "iter", "success"} <= content.keys():
            raise ValueError("missing keys")
    except Exception:  # torch reports a bad file through many kinds of exception
        raise InputError(
            f"{path} is missing or damaged. Restore it from a copy, or delete it and --resume to repeat its phase."
        ) from None
    if content["format_version"] > FORMAT_VERSION:
        raise InputError(f"{path} comes from a newer release. Upgrade phys2real.")
    return content
