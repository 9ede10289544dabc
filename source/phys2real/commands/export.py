"""`phys2real export`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, TextIO

import tyro

from phys2real.commands.output import print_json
from phys2real.core.terminal import note


@dataclass(frozen=True)
class Export:
    """Make a run, which can be evaluated and deployed, of what `isaaclab train` wrote."""

    logs: Annotated[tuple[Path, ...], tyro.conf.Positional, tyro.conf.arg(metavar="LOG_FOLDER...")]
    """The folders of a teacher, of its students or of the baseline; or a checkpoint in each, if not the latest."""
    out: Annotated[Path, tyro.conf.arg(metavar="RUN")]
    """A new folder for the run."""
    object: Annotated[str | None, tyro.conf.arg(metavar="OBJECT")] = None
    """The object's folder, if it has moved since training."""
    json: bool = False
    """Print one JSON object in place of the summary."""

    def run(self, stdout: TextIO) -> None:
        from phys2real.commands.exporting import export

        exported = export(self.logs, out=self.out, object=self.object)
        for warning in exported.warnings:
            note(f"Warning: {warning}")
        if self.json:
            print_json(stdout, exported.to_json())
            return
        for checkpoint in exported.checkpoints:
            print(f"Checkpoint: {checkpoint}", file=stdout)
        print(f"Methods: {', '.join(exported.methods)}\nRun: {exported.folder}", file=stdout)
