"""`phys2real export`, and `phys2real.export` in Python."""

from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

from phys2real.commands.config import CommandConfig, json_option, python_function
from phys2real.commands.output import print_json
from phys2real.core.errors import InputError
from phys2real.core.options import option
from phys2real.core.terminal import note

if TYPE_CHECKING:
    from phys2real.learning.isaaclab_export import Exported


@dataclass(frozen=True)
class ExportConfig(CommandConfig):
    """Turn the logs of `isaaclab train` into a run that can be evaluated and deployed."""

    logs: tuple[Path, ...] = option(
        "The log folders of a teacher, of its students or of the baseline. To use a checkpoint other than the latest, "
        "give that file in place of its folder.",
        metavar="LOG_FOLDER...",
        positional=True,
    )
    _: KW_ONLY
    out: Path = option("A new folder for the run.", metavar="RUN")
    object: str | None = option("The object's folder, if it has moved since training.", None, metavar="OBJECT")
    json: bool = json_option()

    def check(self) -> None:
        super().check()
        if not 1 <= len(self.logs) <= 3:
            raise InputError(
                f"Give 1 to 3 log folders, not {len(self.logs)}: a teacher's, the students' or the baseline's."
            )

    def export(self) -> "Exported":
        """Turn the logs of `isaaclab train` into a run that can be evaluated and deployed.

        A teacher's log gives the policy, the students' log gives that policy and the adaptation ensemble, and the
        baseline's log gives `dr`. Logs of many objects make a run that can push any.

        Raises:
            InputError: An argument or a log cannot be used.
        """
        from phys2real.learning.isaaclab_export import export_logs

        return export_logs(self.logs, self.out, self.object)

    def main(self, stdout: TextIO) -> None:
        exported = self.export()
        for warning in exported.warnings:
            note(f"Warning: {warning}")
        if self.json:
            print_json(stdout, exported.to_json())
            return
        for checkpoint in exported.checkpoints:
            print(f"Checkpoint: {checkpoint}", file=stdout)
        print(f"Methods: {', '.join(exported.methods)}\nRun: {exported.folder}", file=stdout)


export = python_function(ExportConfig, ExportConfig.export)
