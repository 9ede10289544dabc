"""The built-in methods, and finding any method by its name.

A name is looked up among the registered methods, then as `module:attribute`, then among the entry points of installed
packages. To add a built-in method, register it at the end of this module.
"""

import re
import shlex
from importlib.metadata import entry_points

from phys2real.control.estimators import EnsembleEstimator, FilterEstimator, FusedEstimator
from phys2real.control.factories import Factory, FactoryMethod, PlainController
from phys2real.control.method import Estimator, Method, Policy
from phys2real.control.mpc import MpcMethod
from phys2real.control.policies import Baseline, DiffusionPolicy
from phys2real.control.probing import ProbingMethod
from phys2real.core.errors import InputError
from phys2real.core.plugins import is_import_path, load, search_current_folder
from phys2real.runs.run import SHIPPED_RUNS, ConfiguredRun

ENTRY_POINT_GROUP = "phys2real.methods"
DEFAULT_METHOD = "filter"
_registered: dict[str, Method] = {}
_DIFFUSION = Method(
    policy=DiffusionPolicy,
    learner="phys2real.learning.diffusion:learn",
    summary="it is told nothing, and imitates demonstrations",
    prior="ignored",
    is_scored=False,
    colour="#999999",
)
_ON_REQUEST: dict[str, Method] = {"probe": ProbingMethod(), "mpc": MpcMethod(), "diffusion": _DIFFUSION}
"""Built-in methods that an evaluation runs only if asked. A user's own method of the same name comes first."""


def register_method(name: str, method: Method | Factory) -> None:
    """Give a `Method`, or a factory of single-environment controllers, a name that `Controller.load` accepts."""
    if not re.fullmatch(r"\w[\w.-]*", name):
        raise InputError(f"{name!r} cannot name a method. Use letters, digits, dots, dashes and underscores.")
    if name in _registered:
        raise InputError(f"There is a method {name!r} already. Choose another name.")
    _registered[name] = _as_method(method, name)


def find_method(name: str) -> Method:
    """Return the method of this name, or raise `InputError`."""
    if name in _registered:
        return _registered[name]
    if isinstance(name, str) and is_import_path(name):
        search_current_folder()
        return _as_method(load(name), name)
    installed = entry_points(group=ENTRY_POINT_GROUP)
    if name in installed.names:
        return _as_method(load(installed[name].value), name)
    if name not in _ON_REQUEST:
        names = ", ".join(dict.fromkeys([*_registered, *_ON_REQUEST, *sorted(installed.names)]))
        raise InputError(f"Unknown method {name!r:.80}. Choose one of: {names}; or give your own as module:factory.")
    return _ON_REQUEST[name]


def require_method(name: str, run: ConfiguredRun) -> Method:
    """Return the method of this name, or raise `InputError` if the run lacks a graph that it needs."""
    method = find_method(name)
    if method.learner is not None and not method.suits(run):
        named = run.name if run.folder.parent == SHIPPED_RUNS else str(run.folder)
        obj = shlex.quote(str(run.pushed_folder)) if run.pushed_folder else "OBJECT"
        options = f"--run {shlex.quote(named)}" + f" --object {obj}" * run.info.takes_any_object
        raise InputError(
            f"{run.name} has not learned the method {name!r} for this object. Make a run that has, from push logs: "
            f"phys2real imitate LOG... {options} --method {shlex.quote(name)} --out RUN"
        )
    if not method.suits(run):
        raise InputError(
            f"{run.folder} was exported without the networks that the method {name!r} needs. Choose one of: "
            f"{', '.join(methods_of(run))}; or train the rest with `train --from`."
        )
    return method


def methods_of(run: ConfiguredRun) -> list[str]:
    """Return the names of those of `BUILT_IN_METHODS` that the run has the graphs for."""
    return [name for name in BUILT_IN_METHODS if _registered[name].suits(run)]


def default_method(run: ConfiguredRun) -> str:
    """`DEFAULT_METHOD`, unless the run holds only the baseline."""
    usable = methods_of(run)
    return DEFAULT_METHOD if DEFAULT_METHOD in usable else usable[0]


def _as_method(found: object, name: str) -> Method:
    if isinstance(found, Method):
        return found
    if isinstance(found, type) and not issubclass(found, PlainController):
        for part, protocol in (("estimator", Estimator), ("policy", Policy)):
            if issubclass(found, protocol):
                raise InputError(f"{name} is only a part of a method. Give Method({part}={found.__name__}) instead.")
    if not callable(found):
        raise InputError(f"{name} is no method. Give a phys2real.Method, or a function factory(run, prior).")
    return FactoryMethod(factory=found)


# The colours are Okabe and Ito's, which stay distinct under colour blindness.
register_method(
    "privileged", Method(summary="the true value", prior="truth", is_scored=False, is_reference=True, colour="#222222")
)
register_method(
    "dr",
    Method(
        policy=Baseline,
        summary="it is told nothing, and was trained to cope with any CoM (domain randomisation)",
        prior="ignored",
        is_scored=False,
        is_reference=True,
        colour="#d55e00",
    ),
)
register_method("vlm", Method(summary="the prior alone", colour="#e69f00"))
register_method(
    "rma",
    Method(estimator=EnsembleEstimator, summary="an adaptation ensemble's estimate", prior="ignored", colour="#009e73"),
)
register_method(
    "fused", Method(estimator=FusedEstimator, summary="the prior and the ensemble together", colour="#56b4e9")
)
register_method(
    "filter",
    Method(
        estimator=FilterEstimator,
        summary="a Bayesian filter over the prior and every push",
        accumulates=True,
        colour="#0072b2",
    ),
)
BUILT_IN_METHODS = tuple(_registered)
"""The methods that an evaluation compares by default."""
