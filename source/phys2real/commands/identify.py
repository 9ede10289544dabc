"""`phys2real identify`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, TextIO

import tyro

from phys2real.commands.identifying import Identification, identify
from phys2real.commands.output import print_json
from phys2real.core.terminal import note


@dataclass(frozen=True)
class Identify:
    """Estimate the centre of mass from push logs. It needs no trained policy."""

    object: Annotated[str, tyro.conf.Positional, tyro.conf.arg(metavar="OBJECT")]
    """An object folder, in the frame of the logs' poses, or a built-in object: tblock or hammer."""
    logs: Annotated[tuple[Path, ...], tyro.conf.Positional, tyro.conf.arg(metavar="LOG...")]
    """CSV files with t, object_x, object_y, object_yaw, pusher_x and pusher_y."""
    prior: Path | None = None
    """A prior file that was not learned from these logs. If left out: the centroid, with a wide sigma."""
    pusher_radius: Annotated[float | None, tyro.conf.arg(metavar="M")] = None
    """In metres. If left out: that of the deployment that the logs belong to, or else 0.01."""
    mass: Annotated[float | None, tyro.conf.arg(metavar="KG")] = None
    """What the object weighed in these logs. With it, a log's force also gives the table's friction."""
    out: Annotated[Path | None, tyro.conf.arg(metavar="DIR")] = None
    """A new folder for the picture, and the result as a prior file. If left out: identified/NAME-NUMBER."""
    json: bool = False
    """Print one JSON object in place of the summary."""

    def run(self, stdout: TextIO) -> None:
        found = identify(
            self.object, self.logs, prior=self.prior, pusher_radius=self.pusher_radius, out=self.out, mass=self.mass
        )
        if self.json:
            note(_summary(found))
            print_json(stdout, found.to_json())
        else:
            print(_summary(found), file=stdout)


def _summary(found: Identification) -> str:
    if found.pushes:
        lines = [f"Centre of mass: {found.belief}, from {found.pushes} push(es)"]
    else:
        lines = [f"Nothing was learned. The prior stands: {found.belief}"]
    if support := found.support_radius:
        lines.append(f"Spread of the support: {100 * support.mean:.1f} ± {100 * support.sigma:.1f} cm")
    if friction := found.rod_friction:
        lines.append(f"The pusher's friction: {friction.mean:.2f} ± {friction.sigma:.2f}")
    if product := found.mass_times_friction:
        lines.append(f"Mass times the table's friction: {product.mean:.3f} ± {product.sigma:.3f} kg")
    if friction := found.table_friction:
        lines.append(f"The table's friction: {friction.mean:.2f} ± {friction.sigma:.2f}")
    lines += [f"Warning: {text}" for text in found.warnings]
    lines += [f"Picture: {found.picture}", f"Prior file: {found.prior_file}"]
    return "\n".join(lines)
