"""`phys2real import`."""

import itertools
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from phys2real.commands.config import (
    CommandConfig,
    json_option,
)
from phys2real.commands.output import print_json
from phys2real.core.errors import InputError
from phys2real.core.files import is_free, new_folder
from phys2real.core.options import (
    com_range_option,
    lay_flat_option,
    option,
    support_tolerance_option,
)
from phys2real.core.terminal import Progress, note
from phys2real.core.text import in_centimetres, printable
from phys2real.objects.model import MAX_MASS, MIN_MASS, PICTURE_FILE, Axis, Unit

if TYPE_CHECKING:
    from phys2real.objects.importing.pipeline import Imported


def mass_option() -> Any:
    """--mass of `import` and `scan`, for a field of type float."""
    return option("The object's mass [kg].", metavar="KG", within=(MIN_MASS, MAX_MASS), unit="kilograms")


def summary_lines(out: Path, imported: "Imported", scale: str) -> list[str]:
    """The lines that describe a new object folder.

    Args:
        out: The folder.
        imported: The object in it.
        scale: A phrase that says where the object's size came from.
    """
    return [
        f"Size: {in_centimetres(imported.size)} (x, y, z), {scale}",
        f"Pose: {imported.pose_note}",
        *(f"Warning: {warning}" for warning in imported.warnings),
        f"Picture: {out / PICTURE_FILE}",
    ]


def summary_json(out: Path, imported: "Imported") -> dict[str, Any]:
    """The keys that `import` and `scan` both print with --json."""
    return {
        "object": str(out),
        "picture": str(out / PICTURE_FILE),
        "outline": imported.obj.outline,
        "size": imported.size,
        "watertight": imported.watertight,
        "warnings": imported.warnings,
    }


def print_summary(stdout: TextIO, out: Path, lines: list[str]) -> None:
    """Print the summary of `import` or `scan`, and then what the new folder is for.

    Args:
        stdout: The stream for results.
        out: The new object folder.
        lines: The summary.
    """
    print(*lines, f"Object, for `prior`, `deploy any --object` and `train`: {out}", sep="\n", file=stdout)


@dataclass(frozen=True, kw_only=True)
class ImportConfig(CommandConfig):
    """Turn a mesh into an object folder, which the other commands take as OBJECT."""

    mesh: Path = option(
        "An OBJ, STL, PLY, glTF, GLB, USD, STEP or 3MF file, of up to 500 MB.", metavar="MESH", positional=True
    )
    mass: float = mass_option()
    out: Path = option("A new folder. Its name becomes the object's name.", metavar="DIR")
    units: Unit | None = option(
        "The unit of the numbers in the file; this overrides any unit that the file states. Default: the stated unit, "
        "or else metres if the object is then 2 cm to 1 m long.",
        None,
    )
    body: int | None = option(
        "If the file holds several bodies that do not touch, import only this one; 1 is the largest. Default: all of "
        "them, joined into one rigid body.",
        None,
        metavar="N",
    )
    up: Axis | None = option(
        "The mesh's axis that points up while the object is pushed. Default: z or y, whichever gives a stable pose.",
        None,
    )
    lay_flat: bool = lay_flat_option()
    upside_down: bool = option(
        "Turn the object over from the pose it would have had, such as a mug onto its rim.", False
    )
    keep_frame: bool = option(
        "Keep the mesh's own origin and heading, to match a tracker or existing logs. The object is only set level on "
        "the table.",
        False,
    )
    com_range: float = com_range_option()
    support_tolerance: float | None = support_tolerance_option()
    json: bool = json_option()

    def check(self) -> None:
        super().check()
        if self.up and self.lay_flat:
            raise InputError("--up and --lay-flat both choose the pose. Give only one.")

    def main(self, stdout: TextIO) -> None:
        with new_folder(self.out) as folder, Progress(brief=True) as progress:
            from phys2real.objects.importing.pipeline import STEPS, import_mesh

            imported = import_mesh(
                self.mesh,
                folder,
                printable(self.out.resolve().name),
                self.mass,
                units=self.units,
                body=self.body,
                up=self.up,
                lay_flat=self.lay_flat,
                upside_down=self.upside_down,
                keep_frame=self.keep_frame,
                com_range=self.com_range,
                support_tolerance=self.support_tolerance,
                on_step=lambda step: progress.show("import", STEPS.index(step), len(STEPS), step),
            )

        lines = summary_lines(self.out, imported, f"read with {imported.unit_note}")
        lines += [f"To import it as advised: {self._again_with(options)}" for options in imported.advised_options]
        if self.json:
            note("\n".join(lines))
            print_json(stdout, summary_json(self.out, imported))
        else:
            print_summary(stdout, self.out, lines)

    def _again_with(self, advised: str) -> str:
        """This command as a shell line, with the `advised` options in place of those they replace, and a free --out."""
        kept: dict[str, Any] = {"--mass": self.mass, "--units": self.units, "--body": self.body}
        kept |= {"--keep-frame": self.keep_frame, "--support-tolerance": self.support_tolerance}
        if advised.startswith("--com-range"):
            kept |= {"--up": self.up, "--lay-flat": self.lay_flat, "--upside-down": self.upside_down}
        words = ["phys2real", "import", str(self.mesh)]
        for flag, value in kept.items():
            if value:
                words += [flag] if value is True else [flag, str(value)]
        out = next(filter(is_free, (Path(f"{self.out}-{number}") for number in itertools.count(2))))
        return shlex.join([*words, *advised.split(), "--out", str(out)])
