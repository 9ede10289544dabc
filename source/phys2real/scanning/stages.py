"""Keeping each stage's result under a digest of what it was made from, so that only what changed is made again."""

import hashlib
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path

from phys2real.core.files import is_free, new_folder

REVISION = 1
"""Raise it when a stage's results change, so that kept ones are not taken for them."""

type ShowProgress = Callable[[str, int, int], None]
"""A function that reports progress, given the name of the work, the steps done, and the steps in all."""


def digest(*inputs: object) -> str:
    """A short hash of the inputs' `repr`. Renaming an input's class or field changes it, and loses kept stages."""
    return hashlib.sha256(repr((REVISION, inputs)).encode()).hexdigest()[:10]


def file_digests(paths: Iterable[Path]) -> list[str]:
    """The SHA-256 of each file's content."""
    digests = []
    for path in paths:
        with path.open("rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").hexdigest())
    return digests


class Stages:
    """The kept results of a scan's stages, in a folder that no other process is using."""

    def __init__(self, folder: Path, on_kept: Callable[[str], None]) -> None:
        self.folder = folder
        self._on_kept = on_kept
        for abandoned in folder.glob(".*-*.*.partial"):  # left by a kill
            shutil.rmtree(abandoned, ignore_errors=True)

    def result(self, name: str, inputs: tuple[object, ...], make: Callable[[Path], None]) -> Path:
        """The folder that `make` fills from `inputs`. It exists whole or not at all."""
        path = self.folder / f"{name}-{digest(*inputs)}"
        if is_free(path):
            with new_folder(path) as scratch:
                make(scratch)
        else:
            self._on_kept(name)
        return path
