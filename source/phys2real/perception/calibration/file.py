"""The calibration file, which `calibrate` writes and `deploy` checks against the cell and the object."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar
from urllib.parse import quote

import numpy as np
from pydantic import AfterValidator, Field, model_validator

from phys2real.core.errors import InputError
from phys2real.core.files import Record, read_record
from phys2real.core.migrations import rod_as_pusher
from phys2real.geometry.arrays import Array, Vector4
from phys2real.objects.model import PushObject, outline_digest
from phys2real.perception.cell_layout import CellLayout, MarkerSettings, MountedPusher
from phys2real.perception.observations import MAX_SLOPE, TablePlane

MAX_TABLE_DISAGREEMENT = 0.002
"""The cell file's table height and the calibration's may differ by this much [m]."""
_FARTHEST_TRACKER = 50.0
_FARTHEST_MARKER = 3.0
"""A tracker farther from the base, or a marker farther from the object's origin, suggests a wrong unit [m]."""


def _require_rigid(rows: tuple[Vector4, ...]) -> tuple[Vector4, ...]:
    matrix = np.array(rows)
    rotation = matrix[:3, :3]
    is_rotation = np.allclose(rotation.T @ rotation, np.eye(3), atol=1e-3) and np.linalg.det(rotation) > 0
    if not is_rotation or matrix[3].tolist() != [0, 0, 0, 1]:
        raise ValueError("it is not a rigid transform")
    return rows


type RigidTransform = Annotated[tuple[Vector4, Vector4, Vector4, Vector4], AfterValidator(_require_rigid)]
type Slope = Annotated[float, Field(ge=-MAX_SLOPE, le=MAX_SLOPE)]


class Calibration(Record):
    """What `calibrate` measured in one cell. Transforms are 4 x 4, by rows, in metres.

    A depth camera's calibration holds for any object: `object` and `outline` are empty, and `object_from_marker` is the
    identity.
    """

    FORMAT_VERSION: ClassVar[int] = 3

    object: str
    outline: str
    """A digest of the object's outline, which tells apart two objects of the same name."""
    tracker: str
    """The kind of tracker."""
    pusher: MountedPusher
    table_height: float = Field(ge=-1.0, le=1.0)
    table_slope: tuple[Slope, Slope] = (0.0, 0.0)
    """The table's gradient along x and y. Files of format 1 have a level table."""
    robot_from_tracker: RigidTransform
    object_from_marker: RigidTransform
    residuals: tuple[float, ...] = ()
    """The fit's errors [m]: the gap between pusher and object at each touch, or the pusher's offset at each pose."""
    simulated: bool = False

    @model_validator(mode="before")
    @classmethod
    def _from_any_format(cls, content: Any) -> Any:
        return rod_as_pusher(content)

    @property
    def table_plane(self) -> TablePlane:
        """The measured plane of the table."""
        return TablePlane(self.table_height, self.table_slope)

    def plausibility_warnings(self) -> Iterator[str]:
        for name, farthest in (("robot_from_tracker", _FARTHEST_TRACKER), ("object_from_marker", _FARTHEST_MARKER)):
            shift = np.linalg.norm(np.array(getattr(self, name))[:3, 3])
            if shift > farthest:
                yield f"{name} shifts by {shift:.0f} m. Give metres, or calibrate again."
        if any(abs(gap) > 0.01 for gap in self.residuals):
            yield "its residuals are over 1 cm. Calibrate again."


def make_calibration(
    cell: CellLayout,
    obj: PushObject | None,
    robot_from_tracker: Array,
    object_from_marker: Array,
    *,
    table: TablePlane | None = None,
    residuals: Sequence[float] = (),
    simulated: bool = False,
) -> Calibration:
    """Collect the results of a calibration into its record.

    Args:
        cell: The cell that was calibrated.
        obj: The object that carries the marker; None for a depth camera.
        robot_from_tracker: The tracker's pose (4, 4) in the base frame.
        object_from_marker: The marker's pose (4, 4) in the object's frame.
        table: The measured plane of the table. By default, a level one at the cell's `table_height`.
        residuals: The fit's errors [m].
        simulated: Whether the cell was the simulated one.
    """
    table = table or TablePlane(cell.table_height)
    return Calibration(
        object="" if obj is None else obj.name,
        outline="" if obj is None else outline_digest(obj),
        tracker=cell.tracker.kind,
        pusher=cell.pusher,
        table_height=table.height,
        table_slope=table.slope,
        robot_from_tracker=robot_from_tracker.tolist(),
        object_from_marker=object_from_marker.tolist(),
        residuals=tuple(residuals),
        simulated=simulated,
    )


def marker_calibration_file(path: Path, name: str) -> Path:
    """The file of one object's marker among several: calibration-mug.json beside the `path` calibration.json.

    The name is in lower case, since a cell file's `ids` match it in any case.
    """
    safe_name = re.sub(r"[^\w .-]", lambda found: quote(found[0], safe=""), name.lower())
    return path.with_name(f"{path.stem}-{safe_name}{path.suffix}")


def read_calibrations(
    path: Path, cell: CellLayout, objects: Mapping[str, PushObject], simulated: bool
) -> dict[str, Calibration]:
    """Read the calibration of each object, by name.

    Args:
        path: The calibration file of a depth camera, or of a cell's only marker. If the cell's tracker lists `ids`,
            each object has its `marker_calibration_file` instead; a single object without one takes `path` itself.
        cell: The cell in which they are to be used.
        objects: The objects, by name.
        simulated: Whether the cell is the simulated one.
    """
    if isinstance(cell.tracker, MarkerSettings):
        cell.tracker.names_by_id(list(objects))
    calibrations = {}
    for name, obj in objects.items():
        file = marker_calibration_file(path, name) if cell.has_several_markers else path
        if len(objects) == 1 and path.exists() and not file.exists():
            file = path
        calibrations[name] = read_calibration(file, cell, obj, simulated)
    return calibrations


def read_calibration(path: Path, cell: CellLayout, obj: PushObject | None, simulated: bool) -> Calibration:
    """Read a calibration, and refuse it unless it was made with this tracker, pusher, table and object.

    Args:
        path: The calibration file.
        cell: The cell in which it is to be used.
        obj: The object to be pushed. A depth camera's calibration does not depend on it.
        simulated: Whether the cell is the simulated one.
    """
    remedy = "Run `phys2real calibrate` with this object and cell."
    if cell.has_depth_camera:
        remedy = "Run `phys2real calibrate --tracker depth` with this cell."
    if not path.exists():
        raise InputError(f"There is no calibration at {path}. {remedy}")
    calibration = read_record(path, Calibration, remedy)
    if calibration.simulated != simulated:
        raise InputError(f"{path} was made in a {'simulated' if calibration.simulated else 'real'} cell. {remedy}")
    # The simulated cell stands in for every tracker of markers with one of its own.
    is_checked = not simulated or "depth" in (calibration.tracker, cell.tracker.kind)
    if is_checked and calibration.tracker != cell.tracker.kind:
        raise InputError(f"{path} is for a tracker of the kind {calibration.tracker!r}. {remedy}")
    if not cell.has_depth_camera and (obj is None or calibration.outline != outline_digest(obj)):
        raise InputError(f"{path} is for {calibration.object!r}, whose outline is not this object's. {remedy}")
    # The table was measured through the pusher, so another one could hit it. A fixed shape does not follow the radius.
    used = calibration.pusher
    has_same_radius = used.shape.is_fixed or used.radius == cell.pusher.radius
    if not (used.kind == cell.pusher.kind and used.length == cell.pusher.length and has_same_radius):
        raise InputError(f"{path} was made with {used.shape.description}, {used.length:g} m long. {remedy}")
    if abs(calibration.table_height - cell.table_height) > MAX_TABLE_DISAGREEMENT:
        raise InputError(
            f"The cell's table_height is {cell.table_height:g} m, but {path} measured {calibration.table_height:.4f}. "
            "Correct the cell file, or calibrate again."
        )
    return calibration
