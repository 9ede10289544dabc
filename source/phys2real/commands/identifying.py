"""Estimating an object's centre of mass (CoM) from push logs."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

from phys2real.core.belief import CONTRADICTION, Belief
from phys2real.core.files import new_folder, output_folder, require_free
from phys2real.core.logs.reading import read_log, require_log_count
from phys2real.core.terminal import Progress
from phys2real.estimation.prior import read_prior, require_on_object, shape_prior, write_prior
from phys2real.estimation.system_id.measurement import Estimate
from phys2real.estimation.system_id.weight import require_mass, weight_from
from phys2real.evaluation.logged_trials import HAND_WARNING, choose_pusher
from phys2real.objects.model import find_object, load_object
from phys2real.objects.pusher import Pusher

PRIOR_FILE = "prior.json"
POSTERIOR_FILE = "posterior.png"


@dataclass(frozen=True)
class Identification:
    """What `identify` found."""

    belief: Belief
    """The CoM, in metres, in the object's frame. It is the prior if nothing was learned."""
    pushes: int
    """How many pushes it was learned from."""
    prior_is_contradicted: bool
    support_radius: Estimate | None
    """The spread of the object's support [m]. None if nothing was learned."""
    rod_friction: Estimate | None
    """The coefficient of friction between the pusher and the object. None if nothing was learned."""
    warnings: list[str]
    folder: Path
    """The new folder that holds `picture` and `prior_file`."""
    mass_times_friction: Estimate | None = None
    """The object's mass times its coefficient of friction on the table [kg]. None if the logs' force does not tell."""
    table_friction: Estimate | None = None
    """That coefficient, if the mass was given too."""

    @property
    def picture(self) -> Path:
        """The posterior, drawn on the object."""
        return self.folder / POSTERIOR_FILE

    @property
    def prior_file(self) -> Path:
        """The belief, as a file that `--prior` takes."""
        return self.folder / PRIOR_FILE

    def to_json(self) -> dict[str, Any]:
        """What `phys2real identify --json` prints."""
        names = ("support_radius", "rod_friction", "mass_times_friction", "table_friction")
        contact = {name: getattr(self, name) for name in names}
        return {
            "com": asdict(self.belief),
            **{name: estimate.model_dump() for name, estimate in contact.items() if estimate is not None},
            "pushes": self.pushes,
            "prior_is_contradicted": self.prior_is_contradicted,
            "warnings": self.warnings,
            "picture": str(self.picture),
            "prior": str(self.prior_file),
        }


def identify(
    object: str | Path,
    logs: str | Path | Iterable[str | Path],
    *,
    prior: Belief | str | Path | None = None,
    pusher_radius: float | None = None,
    out: str | Path | None = None,
    mass: float | None = None,
) -> Identification:
    """Estimate the CoM from push logs, and write a picture and a prior file. It needs no trained policy.

    Args:
        object: An object folder, in the frame of the logs' poses, or the name of a built-in object.
        logs: One CSV file or several, with t, object_x, object_y, object_yaw, pusher_x and pusher_y.
        prior: A belief or a prior file that was not learned from these logs. If None: the centroid, with a wide sigma.
        pusher_radius: In metres. If None: that of the deployment that the logs belong to, or else the default rod's.
        out: A new folder for the results. If None: identified/NAME-NUMBER.
        mass: What the object weighed in these logs [kg]. With it, the force in a log also gives the table's friction.

    Raises:
        InputError: An argument or a log cannot be used. Nothing is written then.
    """
    object_folder = find_object(object)
    obj = load_object(object_folder)
    paths = [Path(logs)] if isinstance(logs, str | Path) else [Path(log) for log in logs]
    require_log_count(len(paths))
    require_mass(mass)
    rod_radius, out_of_round, _ = choose_pusher(pusher_radius, paths, Pusher())
    if prior is None:
        prior = shape_prior(obj)
    elif not isinstance(prior, Belief):
        prior = read_prior(Path(prior), obj)
    require_on_object(prior, obj)
    if out is not None:
        require_free(Path(out))
    read_logs = [read_log(path, obj.gyration_radius) for path in paths]

    # These load Warp and matplotlib, which bad input need not wait for.
    from phys2real.estimation.identification import infer_com
    from phys2real.evaluation.reports.posterior import posterior_picture
    from phys2real.objects.folder import load_mesh

    with (
        output_folder(out, "identified", object_folder.resolve().name) as folder,
        new_folder(folder) as scratch,
        Progress(brief=True) as progress,
    ):
        found = infer_com(obj, read_logs, prior, rod_radius, partial(progress.show, "pushes"), out_of_round)
        write_prior(scratch / PRIOR_FILE, found.belief, obj, f"{found.pushes} pushes, by identify")
        (scratch / POSTERIOR_FILE).write_bytes(posterior_picture(obj, load_mesh(object_folder), prior, found))

    parameters = found.filter.contact_parameters() if found.pushes else {}
    contact = {name: Estimate(mean=mean, sigma=sigma) for name, (mean, sigma) in parameters.items()}
    is_contradicted = found.filter.doubt > CONTRADICTION
    warnings = list(found.warnings)
    episodes = [episode for log in read_logs for episode in log.episodes]
    weight = weight_from(found.filter.weigh(episodes) if found.pushes else None, episodes, mass)
    warnings += weight.warnings
    if out_of_round:
        warnings.append(HAND_WARNING)
    if is_contradicted:
        warnings.append(f"The pushes contradict the prior ({prior}), and overrule it.")
    return Identification(
        belief=found.belief,
        pushes=found.pushes,
        prior_is_contradicted=is_contradicted,
        support_radius=contact.get("support_radius"),
        rod_friction=contact.get("rod_friction"),
        warnings=warnings,
        folder=folder,
        mass_times_friction=weight.mass_times_friction,
        table_friction=weight.table_friction,
    )
