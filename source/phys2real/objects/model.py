"""A pushable object, as `object.json` describes it.

The object's frame has its origin on the table, at the centre of the outline's bounding box, with +y along the
long axis and z up. Lengths are in metres.
"""

import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import phys2real_assets
import shapely
from numpy.typing import ArrayLike
from pydantic import AfterValidator, Field, PositiveFloat, ValidationInfo, field_validator, model_validator

from phys2real.core.errors import InputError
from phys2real.core.files import Record, read_record
from phys2real.geometry.arrays import Array
from phys2real.objects.footprint import enclosing, footprint_of, read_triangles

ASSETS = Path(phys2real_assets.__file__).parent
OBJECT_FILE = "object.json"
USD_FILE = "object.usda"
MESH_FILE = "mesh.stl"
COLOURED_FILE = "coloured.ply"
PICTURE_FILE = "object.png"
SCANNED_MESH = "scan.ply"
"""The name of the source of a scanned object. That file is not kept."""
CAMERA_PICTURE = "camera.png"
MAX_CORNERS = 512
MIN_MASS = 0.001
MAX_MASS = 50.0
"""An object's mass is plausible between these [kg]."""
POSSIBLE_LENGTH = (0.005, 3.0)
"""Its longest side is plausible in this range [m]."""

type Axis = Literal["x", "y", "z"]
type Point = tuple[float, float]
type Vector3 = tuple[float, float, float]
type Vector4 = tuple[float, float, float, float]
type Transform = tuple[Vector4, Vector4, Vector4, Vector4]


def rounded(values: ArrayLike, decimals: int) -> Any:
    """The values as nested lists for a file: rounded, and with no negative zero."""
    return (np.asarray(values).round(decimals) + 0.0).tolist()


def _counter_clockwise(corners: tuple[Point, ...]) -> tuple[Point, ...]:
    if len(set(corners)) < len(corners):
        raise ValueError("a corner is listed twice")
    polygon = shapely.Polygon(corners)
    if not polygon.is_valid or polygon.area == 0:
        raise ValueError("the polygon crosses itself or has no area")
    return corners if polygon.exterior.is_ccw else corners[::-1]


type Ring = Annotated[
    tuple[Point, ...], Field(min_length=3, max_length=MAX_CORNERS), AfterValidator(_counter_clockwise)
]
"""The corners of a simple polygon, which validation puts in anticlockwise order."""


class Scenario(Record):
    """A known loading of the object to evaluate on, with the vision prior that goes with it."""

    name: str
    com: Point
    prior_mean: Point
    prior_sigma: tuple[PositiveFloat, PositiveFloat]
    prior_source: str


class Source(Record):
    """The mesh that an object was imported from."""

    file: str
    transform: Transform
    """The matrix that takes the file's (x, y, z, 1), in its own unit, to the object's frame."""


class PushObject(Record):
    """A rigid object's shape and mass properties, in its own frame."""

    name: str
    mass: PositiveFloat
    """Nominal mass [kg]."""
    height: PositiveFloat
    outline: Ring
    """The polygon that the rod meets."""
    footprint: Ring = Field(default_factory=lambda fields: fields["outline"])
    """The whole object seen from above, with the parts that are below the rod's tip. It contains the outline."""
    support: Ring
    """The polygon that rests on the table."""
    centroid: tuple[float, float, PositiveFloat]
    """The centre of mass (CoM) if the density were uniform."""
    unit_inertia: tuple[Vector3, Vector3, Vector3]
    """Inertia per kilogram about the centroid, at uniform density [m²]."""
    com_region: Ring
    """The convex region from which training draws the CoM."""
    scenarios: tuple[Scenario, ...] = ()
    source: Source | None = None

    @field_validator("footprint")
    @classmethod
    def _around_the_outline(cls, footprint: tuple[Point, ...], info: ValidationInfo) -> tuple[Point, ...]:
        """The footprint grows with an outline that was edited by hand."""
        whole, outline = shapely.Polygon(footprint), shapely.Polygon(info.data.get("outline", footprint))
        return footprint if whole.covers(outline) else enclosing([whole, outline])

    @model_validator(mode="after")
    def _com_is_supported(self) -> "PushObject":
        hull = shapely.Polygon(self.support).convex_hull
        region = shapely.Polygon(self.com_region)
        if region.convex_hull.area > region.area * (1 + 1e-6):
            raise ValueError("com_region must be convex")
        points = [self.centroid[:2], *(scenario.com for scenario in self.scenarios)]
        if not (hull.contains_properly(region) and hull.contains_properly(shapely.MultiPoint(points))):
            raise ValueError("every centre of mass must lie inside the support, or the object tips over")
        return self

    def doubts(self) -> Iterator[str]:
        if not MIN_MASS <= self.mass <= MAX_MASS:
            yield f"mass is {self.mass:g}. Give kilograms."
        shortest, longest = POSSIBLE_LENGTH
        lengths = {name: np.ptp(getattr(self, name), axis=0).max() for name in ("outline", "footprint", "support")}
        for name, length in (lengths | {"height": self.height}).items():
            if length > 2 * longest:  # it may lie diagonally
                yield f"{name} spans {length:.0f} m. Give metres."
        size = max(*lengths.values(), self.height)
        if size < shortest / 2:
            yield f"the object is only {1000 * size:.2g} mm across. Give metres."
        if self.centroid[2] > self.height:
            yield "centroid is above the object's height. Give both in metres."
        if np.abs(self.unit_inertia).max() > size**2:
            yield "unit_inertia is too large for the object's size. Give square metres, for one kilogram."
        for scenario in self.scenarios:
            if max(map(abs, (*scenario.prior_mean, *scenario.prior_sigma))) > self.radius + size:
                yield f"the prior of {scenario.name!r} is far larger than the object. Give metres."

    @property
    def mesh_to_import(self) -> Source:
        """The file from which `import` can make the object again: the user's, or else the folder's own mesh."""
        if self.source is None or self.source.file == SCANNED_MESH:
            return Source(file=f"its {MESH_FILE}", transform=np.eye(4).tolist())
        return self.source

    @property
    def radius(self) -> float:
        """The distance from the origin to the farthest corner [m]."""
        return max((x * x + y * y) ** 0.5 for x, y in self.outline)

    @property
    def gyration_radius(self) -> float:
        """The radius of gyration about the vertical, at uniform density [m]."""
        return self.unit_inertia[2][2] ** 0.5


def built_in_objects() -> dict[str, Path]:
    """The folder of each object that ships with the package, by its name."""
    return {path.parent.name: path.parent for path in sorted(ASSETS.glob(f"*/{OBJECT_FILE}"))}


def find_object(name_or_folder: str | Path) -> Path:
    """The object folder at this path, or else the built-in one of this name."""
    built_in = built_in_objects()
    if (Path(name_or_folder) / OBJECT_FILE).is_file():
        return Path(name_or_folder)
    if str(name_or_folder) in built_in:
        return built_in[str(name_or_folder)]
    if Path(name_or_folder).is_file():
        raise InputError(
            f"{name_or_folder} is a file. Give an object's folder, which `phys2real import` makes from a mesh."
        )
    raise InputError(
        f"Unknown object {str(name_or_folder)!r}. Give a folder from `import` or `scan`, which holds {OBJECT_FILE}, "
        f"or one of: {', '.join(built_in)}."
    )


def read_surface(obj: PushObject, folder: Path) -> Array | None:
    """The triangles (n, 3, 3) of the object's mesh; None if that is missing, damaged or not of the object's height."""
    triangles = read_triangles(folder / MESH_FILE)
    if triangles is None or abs(triangles[..., 2].max() - obj.height) > 0.003 + 0.25 * obj.height:
        return None
    return triangles


def load_object(name_or_folder: str | Path) -> PushObject:
    """The description in an object folder, or that of the built-in object of this name.

    A description that gives no footprint gets it from the folder's mesh.
    """
    folder = find_object(name_or_folder)
    obj = read_record(folder / OBJECT_FILE, PushObject, "Restore it from a copy.")
    if "footprint" in obj.model_fields_set or (triangles := read_surface(obj, folder)) is None:
        return obj
    return obj.model_copy(update={"footprint": footprint_of(triangles, obj.outline)})


def copy_object(original: Path, copy: Path, names: Sequence[str] = (OBJECT_FILE, MESH_FILE, COLOURED_FILE)) -> None:
    """Copy those of these files that an object's folder has into a new one; by default, all that the viewer needs."""
    copy.mkdir(parents=True)
    for name in names:
        if (original / name).is_file():
            shutil.copyfile(original / name, copy / name)
