"""Rebuild usd_assets/: the built-in objects, the table, the Franka, and the foot to print."""

from pathlib import Path

import tyro
from trimesh.exchange.stl import export_stl

from phys2real.core.files import write_whole
from phys2real.objects.cell_usd import write_franka_usd, write_table_usd
from phys2real.objects.folder import write_prism_folder
from phys2real.objects.model import ASSETS, StoredScenario
from phys2real.objects.printed_foot import printed_foot
from phys2real.objects.prism import prism_object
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


def main(out: Path = ASSETS) -> None:
    """Write every asset under `out`, replacing those that are there."""
    for obj in (TBLOCK, HAMMER):
        (out / obj.name).mkdir(parents=True, exist_ok=True)
        write_prism_folder(out / obj.name, obj)
    write_franka_usd(out / "franka_fr3_rod.usda", Pusher())
    write_table_usd(out / "table.usda")
    write_whole(out / "foot.stl", export_stl(printed_foot(Pusher(kind="foot").shape)))


if __name__ == "__main__":
    tyro.cli(main)
