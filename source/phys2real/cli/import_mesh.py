"""`phys2real import`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, TextIO

import tyro

from phys2real.cli.output import Progress, note, print_json
from phys2real.errors import InputError
from phys2real.files import new_folder
from phys2real.importing.units import Axis, Unit, in_centimetres
from phys2real.objects.model import PICTURE_FILE

MASS = (0.001, 50.0)


@dataclass(frozen=True)
class Import:
    """Turn a mesh into an object folder for `prior` and `train`."""

    mesh: Annotated[Path, tyro.conf.Positional, tyro.conf.arg(metavar="MESH")]
    """An OBJ, STL, PLY, glTF, GLB or USD file."""
    mass: Annotated[float, tyro.conf.arg(metavar="KG")]
    """What the object weighs, in kilograms."""
    out: Annotated[Path, tyro.conf.arg(metavar="DIR")]
    """A new folder. Its name becomes the object's."""
    units: Unit | None = None
    """The mesh's unit. If left out: the one that the file states, or else metres if the size is then plausible."""
    up: Axis | None = None
    """The mesh's axis that points up when the object is pushed. If left out: z or y, whichever rests steadily."""
    lay_flat: bool = False
    """Rest the object with its centre of mass as low as it goes, whatever pose it came in."""
    keep_frame: bool = False
    """Keep the mesh's own origin and heading, to match a tracker or logs, and only set it on the table."""
    com_range: float = 1.0
    """Widens or narrows the area from which training draws the centre of mass, by this factor."""
    json: bool = False
    """Print one JSON object in place of the summary."""

    def run(self, stdout: TextIO) -> None:
        if not MASS[0] <= self.mass <= MASS[1]:
            raise InputError(f"--mass must be from {MASS[0]:g} to {MASS[1]:g}, in kilograms, not {self.mass:g}.")
        if not 0.1 <= self.com_range <= 10:
            raise InputError(f"--com-range must be from 0.1 to 10, not {self.com_range:g}.")
        if self.up and self.lay_flat:
            raise InputError("--up and --lay-flat both choose the pose. Give only one.")

        with new_folder(self.out) as folder, Progress(brief=True) as progress:
            from phys2real.importing.pipeline import STEPS, import_mesh

            imported = import_mesh(
                self.mesh,
                folder,
                self.out.resolve().name,
                self.mass,
                units=self.units,
                up=self.up,
                lay_flat=self.lay_flat,
                keep_frame=self.keep_frame,
                com_range=self.com_range,
                on_step=lambda step: progress.show("import", STEPS.index(step), len(STEPS), step),
            )

        obj, picture = imported.obj, self.out / PICTURE_FILE
        lines = [
            f"Size: {in_centimetres(imported.size)} (x, y, z), read with {imported.unit_note}",
            f"Pose: {imported.pose_note}",
            *(f"Warning: {warning}" for warning in imported.warnings),
            f"Picture: {picture}",
        ]
        if self.json:
            note("\n".join(lines))
            shape = {"outline": obj.outline, "size": imported.size, "watertight": imported.watertight}
            print_json(
                stdout, {"object": str(self.out), "picture": str(picture), **shape, "warnings": imported.warnings}
            )
        else:
            print(*lines, f"Object, for `prior` and `train`: {self.out}", sep="\n", file=stdout)
