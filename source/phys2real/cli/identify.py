"""`phys2real identify`."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, TextIO

import tyro

from phys2real.cli.output import print_json
from phys2real.errors import InputError
from phys2real.estimation.belief import CONTRADICTION
from phys2real.estimation.prior import read_prior, require_on_object, shape_prior, write_prior
from phys2real.files import new_folder, numbered_folder, require_free
from phys2real.objects.model import find_object, load_object
from phys2real.task.settings import ROD_RADIUS
from phys2real.terminal import Progress, note

MAX_LOGS = 2000
PRIOR_FILE, POSTERIOR_FILE = "prior.json", "posterior.png"


def require_pusher_radius(radius: float) -> None:
    if not 0.0005 <= radius <= 0.1:
        raise InputError(f"--pusher-radius must be from 0.0005 to 0.1, in metres, not {radius:g}.")


@dataclass(frozen=True)
class Identify:
    """Estimate the centre of mass from push logs. It needs no trained policy."""

    object: Annotated[str, tyro.conf.Positional, tyro.conf.arg(metavar="OBJECT")]
    """An object folder, in the frame of the logs' poses, or a built-in object: tblock or hammer."""
    logs: Annotated[tuple[Path, ...], tyro.conf.Positional, tyro.conf.arg(metavar="LOG...")]
    """CSV files with t, object_x, object_y, object_yaw, pusher_x and pusher_y."""
    prior: Path | None = None
    """A prior file that was not learned from these logs. If left out: the centroid, with a wide sigma."""
    pusher_radius: Annotated[float, tyro.conf.arg(metavar="M")] = ROD_RADIUS
    """In metres."""
    out: Annotated[Path | None, tyro.conf.arg(metavar="DIR")] = None
    """A new folder for the picture, and the result as a prior file. If left out: identified/NAME-NUMBER."""
    json: bool = False
    """Print one JSON object in place of the summary."""

    def run(self, stdout: TextIO) -> None:
        obj = load_object(object_folder := find_object(self.object))
        if not 1 <= len(self.logs) <= MAX_LOGS:
            raise InputError(f"Give 1 to {MAX_LOGS:,} push logs after OBJECT, not {len(self.logs)}.")
        require_pusher_radius(self.pusher_radius)
        prior = shape_prior(obj) if self.prior is None else read_prior(self.prior, obj)
        require_on_object(prior, obj)
        require_free(out := self.out or numbered_folder("identified", object_folder.resolve().name))

        from phys2real.episodes.log_reading import read_log
        from phys2real.estimation.identification import identify
        from phys2real.objects.folder import load_mesh
        from phys2real.reports.posterior import posterior_picture

        logs = [read_log(path, obj.gyration_radius) for path in self.logs]
        with new_folder(out) as folder, Progress(brief=True) as progress:
            found = identify(obj, logs, prior, self.pusher_radius, lambda *done: progress.show("pushes", *done))
            write_prior(folder / PRIOR_FILE, found.belief, obj, f"{len(found.contacts)} pushes, by identify")
            (folder / POSTERIOR_FILE).write_bytes(posterior_picture(obj, load_mesh(object_folder), prior, found))

        count, warnings = len(found.contacts), found.warnings
        contact = found.filter.contact_parameters(0) if count else {}
        if is_contradicted := bool(found.filter.doubt[0] > CONTRADICTION):
            warnings = [*warnings, f"The pushes contradict the prior ({prior}), and overrule it."]
        lines = [
            f"Centre of mass: {found.belief}, from {count} push(es)"
            if count
            else f"Nothing was learned. The prior stands: {prior}"
        ]
        if contact:
            lines.append(
                "Spread of the support: {:.1f} ± {:.1f} cm".format(*(100 * each for each in contact["support_radius"]))
            )
            lines.append("The pusher's friction: {:.2f} ± {:.2f}".format(*contact["rod_friction"]))
        lines += [
            *(f"Warning: {text}" for text in warnings),
            f"Picture: {out / POSTERIOR_FILE}",
            f"Prior file: {out / PRIOR_FILE}",
        ]
        if not self.json:
            print(*lines, sep="\n", file=stdout)
            return
        note("\n".join(lines))
        print_json(
            stdout,
            {
                "com": asdict(found.belief),
                **{name: {"mean": mean, "sigma": sigma} for name, (mean, sigma) in contact.items()},
                "pushes": count,
                "prior_is_contradicted": is_contradicted,
                "warnings": warnings,
                "picture": str(out / POSTERIOR_FILE),
                "prior": str(out / PRIOR_FILE),
            },
        )
