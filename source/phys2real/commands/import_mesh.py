"""`phys2real import`."""

import itertools
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TextIO

import tyro

from phys2real.commands.output import print_json
from phys2real.core.errors import InputError
from phys2real.core.files import is_free, new_folder
from phys2real.core.terminal import Progress, note
from phys2real.core.text import in_centimetres, printable
from phys2real.objects.model import MAX_MASS, MIN_MASS, PICTURE_FILE, Axis, Unit

if TYPE_CHECKING:
    from phys2real.objects.importing.pipeline import Imported


def check_object_options(mass: float, com_range: float, support_tolerance: float | None) -> None:
    if not MIN_MASS <= mass <= MAX_MASS:
        raise InputError(f"--mass must be from {MIN_MASS:g} to {MAX_MASS:g}, in kilograms, not {mass:g}.")
    if not 0.1 <= com_range <= 10:
        raise InputError(f"--com-range must be from 0.1 to 10, not {com_range:g}.")
    if support_tolerance is not None and not 0.0001 <= support_tolerance <= 0.01:
        raise InputError(f"--support-tolerance must be from 0.0001 to 0.01, in metres, not {support_tolerance:g}.")


def summary_lines(out: Path, imported: "Imported", scale: str) -> list[str]:
    """The lines that describe a new object folder. `scale` says in words where its size came from."""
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
    print(*lines, f"Object, for `prior`, `deploy any --object` and `train`: {out}", sep="\n", file=stdout)


@dataclass(frozen=True)
class Import:
    """Turn a mesh into an object folder for `prior` and `train`."""

    mesh: Annotated[Path, tyro.conf.Positional, tyro.conf.arg(metavar="MESH")]
    """An OBJ, STL, PLY, glTF, GLB, USD, STEP or 3MF file."""
    mass: Annotated[float, tyro.conf.arg(metavar="KG")]
    """What the object weighs, in kilograms."""
    out: Annotated[Path, tyro.conf.arg(metavar="DIR")]
    """A new folder. Its name becomes the object's."""
    units: Unit | None = None
    """The unit of the numbers in the file. If left out: the one that it states, or else metres if that is plausible."""
    body: Annotated[int | None, tyro.conf.arg(metavar="N")] = None
    """Of several bodies that do not touch, import only this one; 1 is the largest. If left out: all, joined."""
    up: Axis | None = None
    """The mesh's axis that points up when the object is pushed. If left out: z or y, whichever rests steadily."""
    lay_flat: bool = False
    """Rest the object with its centre of mass as low as it goes, whatever pose it came in."""
    upside_down: bool = False
    """Turn it over from the pose that it would have had: a mug onto its rim."""
    keep_frame: bool = False
    """Keep the mesh's own origin and heading, to match a tracker or logs, and only set it on the table."""
    com_range: float = 1.0
    """Widens or narrows the area from which training draws the centre of mass, by this factor."""
    support_tolerance: Annotated[float | None, tyro.conf.arg(metavar="M")] = None
    """What is this near the table rests on it, in metres. If left out: 0.001, or up to 0.003 for an uneven scan."""
    json: bool = False
    """Print one JSON object in place of the summary."""

    def run(self, stdout: TextIO) -> None:
        check_object_options(self.mass, self.com_range, self.support_tolerance)
        if self.up and self.lay_flat:
            raise InputError("--up and --lay-flat both choose the pose. Give only one.")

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
        """This command as a shell takes it, with a free --out, and the `advised` options in place of their like."""
        kept: dict[str, Any] = {"--mass": self.mass, "--units": self.units, "--body": self.body}
        kept |= {"--keep-frame": self.keep_frame, "--support-tolerance": self.support_tolerance}
        if advised.startswith("--com-range"):
            kept |= {"--up": self.up, "--lay-flat": self.lay_flat, "--upside-down": self.upside_down}
        words = ["phys2real", "import", str(self.mesh)]
        for option, value in kept.items():
            if value:
                words += [option] if value is True else [option, str(value)]
        out = next(filter(is_free, (Path(f"{self.out}-{number}") for number in itertools.count(2))))
        return shlex.join([*words, *advised.split(), "--out", str(out)])
