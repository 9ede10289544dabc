"""The `import` pipeline, from a mesh file to an object folder. `import_mesh` runs its steps in order.

1. Read the file, and choose its unit. `--units` comes first, then the file's own unit, and then metres.
2. Repair the surface into one closed solid, whose volume gives the centroid and the inertia at uniform density.
3. Choose a resting pose, and project the solid onto the table. The outline is the projection of what lies beside the
   default pusher, 3 to 123 mm above the table. The footprint is that of the whole solid. Both have their holes filled.
4. Decompose the solid into convex colliders.
5. Write the folder, and collect warnings about the size, the density and whether the object can be pushed.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import shapely
import trimesh
from trimesh.exchange.ply import export_ply

from phys2real.core.errors import InputError
from phys2real.core.files import write_whole
from phys2real.core.text import in_centimetres, printable
from phys2real.geometry.arrays import Array
from phys2real.objects import resting
from phys2real.objects.folder import write_object_folder
from phys2real.objects.importing import formats, repair
from phys2real.objects.importing.colliders import beside_the_rod, com_region, make_colliders
from phys2real.objects.importing.formats import MAX_FACES, METRES_PER, require_triangles
from phys2real.objects.importing.repair import chosen_body, joining_warning, separate_bodies
from phys2real.objects.importing.threemf import read_3mf
from phys2real.objects.meshes import coloured_copy
from phys2real.objects.model import COLOURED_FILE, POSSIBLE_LENGTH, Axis, PushObject, Source, Unit, rounded
from phys2real.objects.outline import MAX_OUTLINE_CORNERS, corners_of, footprint_of, join, shadow, width_across
from phys2real.objects.pusher import Pusher
from phys2real.objects.stability import Hazard, find_hazard

MAX_BYTES = 500 * 10**6
READERS = {
    ".obj": formats.read_obj,
    ".stl": formats.read_stl,
    ".ply": formats.read_ply,
    ".gltf": formats.read_gltf,
    ".glb": formats.read_gltf,
    ".3mf": read_3mf,
    **dict.fromkeys((".step", ".stp"), formats.read_step),
    **dict.fromkeys((".usd", ".usda", ".usdc", ".usdz"), formats.read_usd),
}


@dataclass(frozen=True)
class MeshFile:
    """A mesh in its file's own coordinates. The unit and the up axis are None if the file does not state them."""

    mesh: trimesh.Trimesh
    metres_per_unit: float | None
    up: Axis | None
    parts: int
    """How many solid parts the file lists, in a format that does so."""
    warnings: tuple[str, ...]


def read_mesh(path: Path) -> MeshFile:
    """Read a mesh in any format of `READERS`, or raise an `InputError` that says what is wrong with the file."""
    reader = READERS.get(path.suffix.lower())
    if not path.is_file():
        raise InputError(f"{path} is not a file. Give the path of a mesh.")
    if reader is None:
        raise InputError(f"{path} is not a mesh that can be read. Export it as one of: {', '.join(READERS)}.")
    size = path.stat().st_size
    if size > MAX_BYTES:
        raise InputError(f"{path} is larger than {MAX_BYTES // 10**6} MB. Decimate it, or export it without textures.")
    try:
        if size == 0:
            raise ValueError("it is empty")
        vertices, faces, metres_per_unit, up, parts, warnings = reader(path)
        require_triangles(vertices, faces)
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"Cannot use {path}: {error}. Export it again as a triangle mesh.") from None
    except OSError as error:
        raise InputError(f"Cannot read {path} ({error.strerror}). Check its permissions.") from None
    if len(faces) > MAX_FACES:
        raise InputError(f"{path} has more than {MAX_FACES:,} faces. Decimate it.")
    return MeshFile(trimesh.Trimesh(vertices, faces, process=False), metres_per_unit, up, parts, warnings)


MAX_LENGTH = 0.40
"""The longest object that the pusher can get around in a workspace 50 cm deep [m]."""
MIN_DENSITY = 10.0
MAX_DENSITY = 23_000.0
"""Plausible densities run from light foam to the heaviest metal [kg/m³]."""
PLAUSIBLE_LENGTH = (0.02, 1.0)
"""A file that names no unit is taken to be in metres if its longest side is then in this range [m]."""
_OTHER_UNITS = " It would be "


def _unit_name(metres: float) -> str:
    """The name of the unit that is this many metres long."""
    units = METRES_PER | {"µm": 1e-6, "ft": 0.3048}
    return next((name for name, size in units.items() if np.isclose(size, metres)), f"{metres:g} m")


def choose_scale(extents: Array, stated: float | None, asked: Unit | None) -> tuple[float, str]:
    """Decide what a mesh's numbers mean, and refuse a unit that gives it an implausible size.

    Args:
        extents: (3,): the sides of its bounding box, in the file's own numbers.
        stated: The metres per unit that the file states, if any.
        asked: The value of `--units`, if any. It replaces `stated`.

    Returns:
        The metres per unit, and words that say where that came from.
    """
    shortest, longest = POSSIBLE_LENGTH
    if asked is not None:
        scale = METRES_PER[asked]
        origin = f"--units {asked}"
        if stated is not None and _unit_name(stated) != asked:
            origin += f", in place of the file's own unit, {_unit_name(stated)}"
    elif stated is not None:
        scale = stated
        origin = f"the file's own unit, {_unit_name(stated)}"
    else:
        scale = 1.0
        origin = "metres, as the file names no unit"
        shortest, longest = PLAUSIBLE_LENGTH
    if shortest <= scale * extents.max() <= longest:
        return scale, origin
    sizes = "; ".join(f"{name}: {in_centimetres(extents * size)}" for name, size in METRES_PER.items())
    raise InputError(f"The mesh has an unlikely size when read with {origin}. Choose --units by its size: {sizes}.")


def size_cautions(obj: PushObject, size: Array, volume: float, scale: float) -> list[str]:
    """Warnings that the mesh may have been read in the wrong unit. The last names the units that would fit.

    Args:
        obj: The object as it was read.
        size: The sides (3,) of its bounding box [m].
        volume: Its volume [m³].
        scale: The metres per unit of the file that it was read with.
    """
    cautions = []
    length = width_across(obj.footprint)
    if length > MAX_LENGTH:
        cautions.append(
            f"It is too large for the workspace: {100 * length:.0f} cm across, and the pusher can get around about "
            f"{100 * MAX_LENGTH:g} cm. Check --units."
        )
    density = obj.mass / volume
    if not MIN_DENSITY < density < MAX_DENSITY:
        cautions.append(f"Its density would be {density:,.0f} kg/m³. Check --units, and that --mass is in kilograms.")
    factors = {unit: metres / scale for unit, metres in METRES_PER.items()}
    fitting = [
        f"{in_centimetres(factor * size)} with --units {unit}"
        for unit, factor in factors.items()
        if PLAUSIBLE_LENGTH[0] <= factor * length <= MAX_LENGTH and MIN_DENSITY < density / factor**3 < MAX_DENSITY
    ]
    if cautions and fitting:
        cautions[-1] += f"{_OTHER_UNITS}{', or '.join(fitting)}."
    return cautions


def for_a_scan(warning: str) -> str:
    """An importer's warning as it applies to a scan, which has a scale and no --units."""
    return warning.partition(_OTHER_UNITS)[0].replace("--units", "the scale") if "--units" in warning else warning


def pushing_cautions(obj: PushObject, hazard: Hazard | None, is_size_in_doubt: bool) -> Iterator[str]:
    """Yield a warning for each thing, apart from its size, that will hinder pushing an object.

    Args:
        obj: The object.
        hazard: The result of the stability check with the default pusher.
        is_size_in_doubt: Whether there are `size_cautions`, which may be the cause of the hazard.
    """
    if hazard:
        condition = "If its size is right: " if is_size_in_doubt else ""
        yield f"{condition}{hazard} As it is, `eval`, `demo` and `deploy` refuse it with the standard rod."
    outline = shapely.Polygon(obj.outline)
    if shapely.Polygon(obj.support).area > 3 * outline.convex_hull.area:
        yield "It stands on a sheet much wider than itself. If that is the table, crop it out of the mesh."
    away = outline.convex_hull.distance(shapely.Point(0, 0))
    if away > 0.05:
        yield f"Its origin is {100 * away:.0f} cm outside it, and goals are set for the origin. Leave --keep-frame out."


STEPS = ("reading", "closing", "outline", "colliders", "writing")
"""The names that `import_mesh` reports its progress by, in order."""
MIN_THICKNESS = 0.0002
"""A mesh that is thinner is refused as flat [m]."""


@dataclass(frozen=True)
class Imported:
    """An imported object, and what the user should be told about it."""

    obj: PushObject
    size: tuple[float, float, float]
    """The sides of its bounding box in its own frame [m]."""
    watertight: bool
    unit_note: str
    """Words that say where the unit came from."""
    pose_note: str
    """Words that say how the resting pose was chosen."""
    warnings: list[str]
    """Whole sentences about what was left out, joined or guessed, and about what will hinder pushing."""
    advised_options: tuple[str, ...]
    """If the object cannot be pushed as it is, options of `import` with which it could be. Each entry is enough."""


def import_mesh(
    path: Path,
    folder: Path,
    name: str,
    mass: float,
    *,
    units: Unit | None = None,
    body: int | None = None,
    up: Axis | None = None,
    lay_flat: bool = False,
    upside_down: bool = False,
    keep_frame: bool = False,
    com_range: float = 1.0,
    support_tolerance: float | None = None,
    on_step: Callable[[str], None] = lambda step: None,
) -> Imported:
    """Make an object folder from a mesh file. The keywords are the options of `phys2real import`.

    Args:
        path: The mesh file, in any format of `READERS`.
        folder: An existing folder to write into.
        name: The object's name.
        mass: Its mass [kg].
        units: The unit of the file's numbers, in place of any that the file states.
        body: Which of several separate bodies to import, counting from 1. By default, all are joined.
        up: The file's axis that points up. By default, a stable pose is found.
        lay_flat: Rest the object in the pose with the lowest centre of mass.
        upside_down: Turn the chosen pose over.
        keep_frame: Keep the file's origin and heading, and only set the object level on the table.
        com_range: The size of the centre-of-mass region for training, in standard deviations of the volume.
        support_tolerance: How close to the table a point must be to rest on it [m]. By default, 1 to 3 mm.
        on_step: Called with each of `STEPS` as it starts.
    """
    on_step("reading")
    file = read_mesh(path)
    warnings = list(file.warnings)
    middle = np.median(file.mesh.triangles_center, axis=0)
    surface = repair.tidy(file.mesh.apply_translation(-middle))  # single precision needs small numbers
    flat = InputError(f"{path} is flat: it has no thickness. Give a solid, or extrude this one.")
    if not len(surface.faces) or surface.area == 0:
        raise flat
    if specks := repair.drop_specks(surface):
        warnings.append(f"{specks} small floating part(s) were left out.")
    scale, unit_note = choose_scale(surface.extents, file.metres_per_unit, units)
    surface.apply_scale(scale)
    file_origin = -scale * middle
    bodies = separate_bodies(surface)
    if body is not None:
        surface = chosen_body(file.mesh.apply_scale(scale), bodies, body, path)
    if joining := joining_warning(bodies, file.parts) if body is None else joining_warning([surface], 1):
        warnings.append(joining)
    if np.ptp(surface.vertices @ repair.principal_axes(surface)[0]) < MIN_THICKNESS:
        raise flat

    on_step("closing")
    capped = repair.cap_holes(surface)
    solid = repair.close(capped)
    missing = 1 - surface.area / capped.area
    spare = 1 - file.mesh.referenced_vertices.mean()
    if missing > 0.05 or (missing > 0 and spare > 0.05):
        warnings.append(f"The mesh is open, and {missing:.0%} of its surface was filled in. Look at mesh.stl.")
        if spare > 0.05:
            warnings.append(f"{spare:.0%} of its vertices have no face. If the file was cut off, export it again.")

    on_step("outline")
    hull = surface.convex_hull
    poses = resting.RestingPoses(hull, solid.center_mass)
    axes: list[Axis]
    if lay_flat:
        axes = []
    elif up:
        axes = [up]
    else:
        axes = resting.likely_up_axes(surface.bounds - file_origin, file.up, poses)
    kept_axis, pose = poses.first_steady(axes)
    if up and not kept_axis:
        raise InputError(f"The object falls over with {up} up. Leave --up out to have a steady pose found.")
    if axes and not kept_axis:
        warnings.append("It does not rest steadily as it came, so it was laid down. Put it on the table as pictured.")
    if kept_axis == "y" and not (up or file.up) and poses.near(resting.UP["z"]) is not None:
        warnings.append("The file names no up axis, and was taken to be drawn y up. To have z up, give --up z.")
    pose_note = _pose_note(kept_axis, pose)
    if upside_down:
        inverted = poses.near(-pose)
        if inverted is None:
            raise InputError("The object falls over when it is upside down. Leave --upside-down out.")
        pose = inverted
        pose_note = "upside down"

    placement = _onto_table(hull.vertices, pose, file_origin)
    level = trimesh.transform_points(capped.vertices, placement)[capped.faces]
    areas = shadow(beside_the_rod(level)) or shadow(level)
    if len(areas) > (len(bodies) if body is None else 1):
        warnings.append(f"At the pusher's height it is in {len(areas)} parts. They are joined, and move as one body.")
    outline = join(areas)
    if not keep_frame:
        frame = resting.standard_frame(outline, (placement @ (*solid.center_mass, 1.0))[:3])
        outline = shapely.transform(outline, lambda points: trimesh.transform_points(points, frame))
        placement = trimesh.transformations.planar_matrix_to_3D(frame) @ placement
    for mesh in (capped, solid, hull):
        mesh.apply_transform(placement)
    from_file = placement @ trimesh.transformations.scale_and_translate(scale, file_origin)
    source = Source(file=printable(path.name), transform=from_file.tolist())
    contact_height = support_tolerance or resting.contact_height(capped.triangles)
    resting_area = resting.support_of(capped.vertices, contact_height)
    obj = _describe(name, mass, solid, hull.bounds[1, 2], outline, resting_area, com_range, source)

    on_step("colliders")
    pieces, cells = make_colliders(obj, capped.triangles, contact_height)
    on_step("writing")
    write_object_folder(folder, obj, solid, pieces, cells)
    if (coloured := coloured_copy(solid, path, from_file)) is not None:
        write_whole(folder / COLOURED_FILE, export_ply(coloured))
    hazard = find_hazard(obj, folder, Pusher())
    size_warnings = size_cautions(obj, hull.extents, solid.volume, scale)
    warnings = [*size_warnings, *warnings, *pushing_cautions(obj, hazard, bool(size_warnings))]
    advised = hazard.import_options if hazard else ()
    x, y, z = hull.extents.round(6).tolist()
    return Imported(obj, (x, y, z), bool(solid.is_watertight), unit_note, pose_note, warnings, advised)


def _pose_note(kept_axis: Axis | None, pose: Array) -> str:
    if kept_axis is None:
        return "with its centre of mass as low as it goes"
    tilt = np.degrees(np.arccos(pose.clip(-1, 1) @ resting.UP[kept_axis]))
    return f"as it came, {kept_axis} up, levelled by {tilt:.1f}°"


def _onto_table(vertices: Array, up: Array, origin: Array) -> Array:
    """The transform (4, 4) that turns `up` to z about `origin`, and sets `vertices` down on z = 0 under it."""
    transform = np.eye(4)
    transform[:3, :3] = resting.levelling(up)
    transform[:2, 3] = -transform[:2, :3] @ origin
    transform[2, 3] = -(vertices @ up).min()
    return transform


def _describe(
    name: str,
    mass: float,
    solid: trimesh.Trimesh,
    height: float,
    outline: shapely.Polygon,
    resting_area: shapely.Polygon,
    com_range: float,
    source: Source,
) -> PushObject:
    support = corners_of(resting.support_under(resting_area, solid.center_mass[:2]), 64, 0.0002)
    region = com_region(solid, shapely.Polygon(support), com_range)
    corners = corners_of(outline, MAX_OUTLINE_CORNERS)
    return PushObject(
        name=name,
        mass=mass,
        height=round(height, 7),
        outline=corners,
        # In the precision of mesh.stl, so that it is what loading measures for a folder that stores none.
        footprint=footprint_of(solid.triangles.astype(np.float32).astype(float), corners),
        support=support,
        centroid=rounded(solid.center_mass, 9),
        unit_inertia=rounded(solid.moment_inertia / solid.mass, 12),
        com_region=corners_of(region, 24, region.length / 2000),
        source=source,
    )
