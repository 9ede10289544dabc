"""`PushObject`, the description of a rigid object, and loading it from an object folder.

An object folder holds the description in `object.json`, a closed mesh in `mesh.stl`, convex colliders in `object.usda`,
and a picture. Only the description is needed for the planar engine, so this module imports neither trimesh nor, until a
collider is asked for, USD.

Lengths are in metres. The object's frame has its origin on the table, with z up. By default, `import` puts that origin
at the centre of the outline's bounding box, with +y along the long axis.
"""

import hashlib
import itertools
import json
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import phys2real_assets
import shapely
from numpy.typing import ArrayLike, NDArray
from pydantic import AfterValidator, Field, PositiveFloat, ValidationInfo, field_validator, model_validator

from phys2real.core.errors import InputError
from phys2real.core.files import Record, read_record
from phys2real.geometry.arrays import Array, Matrix4, Point, Vector3
from phys2real.objects.outline import enclosing, footprint_of, moments, plausible_coms, read_triangles, width_across

ASSETS = Path(phys2real_assets.__file__).parent
OBJECT_FILE = "object.json"
USD_FILE = "object.usda"
MESH_FILE = "mesh.stl"
COLOURED_FILE = "coloured.ply"
PICTURE_FILE = "object.png"
SCANNED_MESH = "scan.ply"
"""The name that a scanned object gives as its source. That file is not kept."""
CAMERA_PICTURE = "camera.png"
MAX_CORNERS = 512
MIN_MASS = 0.001
MAX_MASS = 50.0
"""The range of an object's plausible mass [kg]."""
POSSIBLE_LENGTH = (0.005, 3.0)
"""The range in which an object's longest side is plausible [m]."""
LARGEST_OBJECT = 1.0
"""A user's outline that is wider than this is taken to be in another unit [m]."""
SMALLEST_OBJECT = 0.002

type Axis = Literal["x", "y", "z"]
type Unit = Literal["m", "cm", "mm", "in"]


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


class StoredScenario(Record):
    """A scenario as object.json stores it: a known centre of mass (CoM), and the prior that goes with it."""

    name: str
    com: Point
    prior_mean: Point
    prior_sigma: tuple[PositiveFloat, PositiveFloat]
    prior_source: str


class Source(Record):
    """The mesh that an object was imported from."""

    file: str
    transform: Matrix4
    """The matrix that takes the file's (x, y, z, 1), in its own unit, to the object's frame."""


class PushObject(Record):
    """A rigid object's shape and mass properties, in its own frame."""

    name: str
    mass: PositiveFloat
    """Nominal mass [kg]."""
    height: PositiveFloat
    outline: Ring
    """The polygon that the pusher meets, seen from above."""
    footprint: Ring = Field(default_factory=lambda fields: fields["outline"])
    """The whole object seen from above, with the parts that are below the pusher's tip. It contains the outline."""
    support: Ring
    """The support polygon: the area on which the object rests."""
    centroid: tuple[float, float, PositiveFloat]
    """The centre of mass (CoM) if the density were uniform."""
    unit_inertia: tuple[Vector3, Vector3, Vector3]
    """Inertia per kilogram about the centroid, at uniform density [m²]."""
    com_region: Ring
    """The convex region from which training draws the CoM."""
    scenarios: tuple[StoredScenario, ...] = ()
    source: Source | None = None
    whole_outline: Ring | None = Field(None, exclude=True)
    """The folder's outline, once `outline` has been replaced by what a pusher with a foot meets. It is not stored."""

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

    def plausibility_warnings(self) -> Iterator[str]:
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
    def stored_outline(self) -> tuple[Point, ...]:
        """The outline as the standard rod meets it. It identifies the object, whichever pusher is used."""
        return self.whole_outline or self.outline

    @property
    def radius(self) -> float:
        """The distance from the origin to the outline's farthest corner [m]."""
        return max((x * x + y * y) ** 0.5 for x, y in self.outline)

    @property
    def gyration_radius(self) -> float:
        """The radius of gyration about the vertical, at uniform density [m]."""
        return self.unit_inertia[2][2] ** 0.5


def built_in_objects() -> dict[str, Path]:
    """The folder of each object that ships with the package, by its name."""
    return {path.parent.name: path.parent for path in sorted(ASSETS.glob(f"*/{OBJECT_FILE}"))}


def find_object(name_or_folder: str | Path) -> Path:
    """Find an object's folder: the one at this path, or else the built-in one of this name."""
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
    """Copy an object's files into a new folder.

    Args:
        original: The object's folder.
        copy: A folder that does not exist yet.
        names: The files to copy, where they exist. The default is all that the viewer needs.
    """
    copy.mkdir(parents=True)
    for name in names:
        if (original / name).is_file():
            shutil.copyfile(original / name, copy / name)


def outline_digest(obj: PushObject) -> str:
    """A digest of the stored outline, to a tenth of a millimetre. Runs, calibrations and twins store it."""
    return hashlib.sha256(json.dumps(np.round(obj.stored_outline, 4).tolist()).encode()).hexdigest()[:16]


def same_outline(one: PushObject, other: PushObject) -> bool:
    """Whether two objects have one outline, to a tenth of a millimetre, whichever corner it is listed from."""
    return shapely.LinearRing(one.stored_outline).hausdorff_distance(shapely.LinearRing(other.stored_outline)) <= 1e-4


_UNIT_CUBE = list(itertools.product((-0.5, 0.5), repeat=3))


def require_usd(object_folder: Path) -> None:
    """Refuse a missing or damaged USD asset at once, since Isaac Lab would take minutes to find out."""
    from pxr import Sdf, Tf

    path = object_folder / USD_FILE
    try:
        readable = path.is_file() and Sdf.Layer.OpenAsAnonymous(str(path)).defaultPrim
    except Tf.ErrorException:
        readable = False
    if not readable:
        raise InputError(f"{path} is missing or damaged, and the 3D simulation needs it. Restore it from a copy.")


def read_colliders(path: Path) -> list[NDArray[np.float64]]:
    """Read the corners (n, 3) of each convex collider from a USD asset, in the object's frame [m]."""
    from pxr import Usd, UsdGeom, UsdPhysics

    stage = Usd.Stage.Open(str(path))
    colliders = []
    for prim in stage.Traverse():
        if prim.HasAPI(UsdPhysics.CollisionAPI):
            corners = UsdGeom.Mesh(prim).GetPointsAttr().Get() if prim.IsA(UsdGeom.Mesh) else _UNIT_CUBE
            placement = np.array(UsdGeom.Xformable(prim).GetLocalTransformation())  # USD multiplies row vectors
            colliders.append(np.array(corners) @ placement[:3, :3] + placement[3, :3])
    return colliders


def flat_object(
    name: str, outline: Sequence[Point], height: float, mass: float, com_region: Sequence[Point] | None = None
) -> PushObject:
    """Describe the prism that stands on an outline, at uniform density.

    Args:
        name: The object's name.
        outline: The corners of a simple polygon [m].
        height: The prism's height [m].
        mass: Its mass [kg].
        com_region: The convex region from which training draws the CoM [m]. The default is `plausible_coms`.
    """
    spread = moments(outline)
    if com_region is None:
        com_region = plausible_coms(spread, shapely.Polygon(outline).convex_hull).exterior.coords[:-1]
    second = np.pad(spread.covariance, (0, 1)) + np.diag([0.0, 0.0, height**2 / 12])
    return PushObject(
        name=name,
        mass=mass,
        height=height,
        outline=tuple(outline),
        support=tuple(outline),
        centroid=(*spread.centroid, height / 2),
        unit_inertia=(np.trace(second) * np.eye(3) - second).tolist(),
        com_region=tuple(com_region),
    )


def read_polygon(corners: Any, what: str) -> tuple[Point, ...]:
    """Check a user's corners, and return them as an anticlockwise simple polygon without repeated corners.

    `what` names the polygon in the message of an `InputError`.
    """
    try:
        points = np.array(corners, dtype=float)
    except (TypeError, ValueError):
        points = np.empty(0)
    if points.ndim != 2 or points.shape[1] != 2 or not np.isfinite(points).all():
        raise InputError(f"The {what} must be a list of (x, y) corners, finite and in metres, not {corners!r:.80}.")
    points = points[(points != np.roll(points, 1, axis=0)).any(axis=1)]
    if not 3 <= len(points) <= MAX_CORNERS:
        raise InputError(f"The {what} has {len(points)} distinct corners. Give 3 to {MAX_CORNERS}.")
    polygon = shapely.Polygon(points)
    if not polygon.is_valid or polygon.area < 1e-6 * polygon.length**2:
        raise InputError(f"The {what} crosses itself or has no area. List its corners in order, once around it.")
    return tuple((x, y) for x, y in (points if polygon.exterior.is_ccw else points[::-1]).tolist())


def object_of_outline(corners: Any) -> PushObject:
    """Make an object from a user's outline, in that outline's frame. Its height and mass are placeholders."""
    outline = read_polygon(corners, "outline")
    across = width_across(outline)
    if not SMALLEST_OBJECT <= across <= LARGEST_OBJECT:
        guess = ", so it seems to be in millimetres or centimetres" if across > LARGEST_OBJECT else ""
        raise InputError(f"The outline is {across:.4g} m across{guess}. Give its corners in metres.")
    return flat_object("outline", outline, height=0.03, mass=0.2)
