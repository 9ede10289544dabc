"""Rebuild usd_assets/: the built-in objects, the demo's letters, the table, the Franka, and the foot to print."""

from pathlib import Path

import shapely
import tyro
from trimesh.exchange.stl import export_stl

from phys2real.core.files import write_whole
from phys2real.objects.cell_usd import write_franka_usd, write_table_usd
from phys2real.objects.folder import write_object_folder, write_prism_folder
from phys2real.objects.model import ASSETS, StoredScenario, rounded
from phys2real.objects.printed_foot import printed_foot
from phys2real.objects.prism import extrude, prism_cells, prism_object, prism_pieces
from phys2real.objects.pusher import Pusher


def paper_scenario(name: str, com_y: float, prior_y: float, sigma_y: float) -> StoredScenario:
    return StoredScenario(
        name=name,
        com=(0.0, com_y),
        prior_mean=(0.0, prior_y),
        prior_sigma=(0.005, sigma_y),
        prior_source="the paper's along y (Wang et al. 2026); 0 ± 0.5 cm assumed along x",
    )


TBLOCK = prism_object(
    "tblock",
    outline=[
        *[(-0.025, -0.1), (0.025, -0.1), (0.025, 0.05), (0.1, 0.05)],
        *[(0.1, 0.1), (-0.1, 0.1), (-0.1, 0.05), (-0.025, 0.05)],
    ],
    height=0.04,
    mass=0.343,
    com_bounds=((-0.03, -0.035), (0.03, 0.075)),
    scenarios=[paper_scenario("top", 0.061, 0.040, 0.014), paper_scenario("bottom", -0.007, 0.0076, 0.0155)],
)

# The paper gives its hammer's mass and prior, but no outline or true CoM. This one is as long as the YCB hammer
# and balances where that one is estimated to, 262 mm from the end of the handle.
HAMMER = prism_object(
    "hammer",
    outline=[
        *[(-0.015, -0.165), (0.015, -0.165), (0.015, 0.13), (0.065, 0.13), (0.065, 0.165)],
        *[(-0.025, 0.165), (-0.065, 0.142), (-0.065, 0.13), (-0.015, 0.13)],
    ],
    height=0.03,
    mass=0.62,
    com_bounds=((-0.01, -0.13), (0.01, 0.13)),
    scenarios=[paper_scenario("hammer", 0.097, 0.089, 0.012)],
)

LETTER_HEIGHT = 0.03
LETTER_STROKE = 0.034


def letter_shapes() -> dict[str, shapely.Polygon]:
    """The letters that the demo tidies, seen from above: 14 cm from top to bottom, and centred on the origin [m]."""
    half = LETTER_STROKE / 2
    stem = shapely.box(-half, -0.07, half, 0.07)
    bowl = shapely.Point(-0.01, 0.0).buffer(0.07, quad_segs=6).intersection(shapely.box(-0.01, -1, 1, 1))
    solid_d = bowl.union(shapely.box(-0.055, -0.07, -0.01, 0.07))
    fork = shapely.MultiLineString([[(0, -0.1), (0, -0.005), (side * 0.062, 0.1)] for side in (-1, 1)])
    return {
        "T": stem.union(shapely.box(-0.06, 0.07 - LETTER_STROKE, 0.06, 0.07)),
        "I": shapely.box(-0.02, -0.07, 0.02, 0.07),
        "D": solid_d.difference(solid_d.buffer(-LETTER_STROKE)),
        "Y": fork.buffer(half, join_style="mitre").intersection(shapely.box(-1, -0.07, 1, 0.07)),
    }


def write_letter(folder: Path, shape: shapely.Polygon) -> None:
    """Write a wooden letter, named after its folder. Only its mesh has the hole of a D, which no pusher enters."""
    shape = shape.simplify(1e-4).normalize().reverse()
    x, y = rounded(shape.centroid.coords[0], 3)
    com_bounds = rounded([(x - 0.01, y - 0.025), (x + 0.01, y + 0.025)], 3)
    outline = rounded(shape.exterior.coords[:-1], 4)
    obj = prism_object(folder.name, outline, LETTER_HEIGHT, round(700 * shape.area * LETTER_HEIGHT, 3), com_bounds)
    mesh = extrude(shapely.Polygon(outline, shape.interiors), LETTER_HEIGHT)
    folder.mkdir(parents=True, exist_ok=True)
    write_object_folder(folder, obj, mesh, prism_pieces(obj), prism_cells(obj))


def main(out: Path = ASSETS) -> None:
    """Write every asset under `out`, replacing those that are there."""
    for obj in (TBLOCK, HAMMER):
        (out / obj.name).mkdir(parents=True, exist_ok=True)
        write_prism_folder(out / obj.name, obj)
    for name, shape in letter_shapes().items():
        write_letter(out / "letters" / name, shape)
    write_franka_usd(out / "franka_fr3_rod.usda", Pusher())
    write_table_usd(out / "table.usda")
    write_whole(out / "foot.stl", export_stl(printed_foot(Pusher(kind="foot").shape)))


if __name__ == "__main__":
    tyro.cli(main)
