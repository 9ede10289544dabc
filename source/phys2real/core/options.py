"""Declaring a command's options, each of them once.

A config class is a frozen dataclass that derives from `Options` and declares every field with `option`. One
declaration gives the command-line flag, the Python keyword, the help text and the allowed range:

    trials: int = option("Number of trials.", 1, within=(1, 999))

`commands/config.py` builds the parser and the Python function from such a class. A package that needs many of a
command's options declares them as a class of its own, and the command's config derives from that. The functions at
the end of this module declare the options that several of those classes share.
"""

from dataclasses import MISSING, Field, dataclass, field, fields
from typing import Any, Literal

from phys2real.core.errors import InputError

MAX_SEED = 2**32 - 1

type DeviceRequest = Literal["auto", "cpu", "cuda"]
type LoggerName = Literal["tensorboard", "wandb"]


@dataclass(frozen=True)
class OptionSpec:
    """What `option` records about a field, besides its type and its default. See there for the attributes."""

    help: str
    metavar: str | None
    positional: bool
    flag: str | None
    within: tuple[float, float] | None
    unit: str | None
    only: Literal["command line", "python"] | None


def option(
    help: str,
    default: Any = MISSING,
    *,
    metavar: str | None = None,
    positional: bool = False,
    flag: str | None = None,
    within: tuple[float, float] | None = None,
    unit: str | None = None,
    only: Literal["command line", "python"] | None = None,
) -> Any:
    """Declare a field of a config class.

    A boolean that is true by default gets the flag --no-NAME, and its help describes that flag.

    Args:
        help: The text for `--help` and for Python's `help`. If the default is None, it says what that means.
        default: The default value. Without one, the option is required.
        metavar: The value's placeholder in `--help`.
        positional: Whether it is a positional argument on the command line.
        flag: The flag's name without its dashes, if that is not the field's name.
        within: The least and the greatest allowed value.
        unit: The unit's name, such as "metres", for the message that refuses a value out of range.
        only: Restricts the option to the command line or to Python.
    """
    return field(
        default=default,
        metadata={"help": help, OptionSpec: OptionSpec(help, metavar, positional, flag, within, unit, only)},
    )


def spec_of(declared: Field[Any]) -> OptionSpec:
    """The declaration of a field that was made with `option`."""
    return declared.metadata[OptionSpec]


def flag_of(declared: Field[Any]) -> str:
    """The field's flag on the command line, such as --max-step or --no-verify."""
    name = spec_of(declared).flag or declared.name.replace("_", "-")
    return f"--no-{name}" if declared.default is True else f"--{name}"


def require_within(flag: str, value: float | None, bounds: tuple[float, float], unit: str | None = None) -> None:
    """Refuse a number that is out of range, or NaN.

    Args:
        flag: The option, as the message names it.
        value: Its value. None passes.
        bounds: The least and the greatest allowed value.
        unit: The unit's name, such as "metres".
    """
    if value is not None and not bounds[0] <= value <= bounds[1]:
        least, greatest, given = (f"{each:,}" if isinstance(each, int) else f"{each:g}" for each in (*bounds, value))
        raise InputError(f"{flag} must be from {least} to {greatest}{f', in {unit}' if unit else ''}, not {given}.")


def require_seed(seed: int) -> None:
    """Refuse a seed that NumPy or torch would not take."""
    require_within("--seed", seed, (0, MAX_SEED))


@dataclass(frozen=True)
class Options:
    """The base of every config class, and of every group of options that a config class derives from."""

    def check(self) -> None:
        """Refuse a value that is out of its range. A subclass extends this with the options that conflict."""
        for declared in fields(self):
            spec = declared.metadata.get(OptionSpec)
            if spec is not None and spec.within is not None:
                require_within(flag_of(declared), getattr(self, declared.name), spec.within, spec.unit)


def seed_option(purpose: str, default: int | None = 0) -> Any:
    """--seed, for a field of type int. `purpose` is its help."""
    return option(purpose, default, within=(0, MAX_SEED))


def device_option(purpose: str) -> Any:
    """--device, for a field of type `DeviceRequest`. `purpose` starts its help."""
    return option(f"{purpose} auto chooses CUDA if it is usable.", "auto")


def push_anyway_option() -> Any:
    """--push-anyway, for a field of type bool."""
    return option("Accept an object that the pusher would miss, hit with the wrist, wedge on or tip over.", False)


def task_option(changes: str) -> Any:
    """--task, for a field of type Path | None. `changes` lists what the file may set."""
    return option(f"A task file (TOML) that sets {changes}.", None, metavar="FILE")


def speed_option() -> Any:
    """--speed, for a field of type float | None."""
    help = "The pusher's top speed, from 0.05 to 0.5 m/s. Default: the task's, usually 0.1."
    return option(help, None, metavar="M/S")


def rate_option() -> Any:
    """--rate, for a field of type float | None."""
    help = "The control rate, from 2.5 to 20 Hz. Default: the task's, usually 2.5; or more, to suit the speed."
    return option(help, None, metavar="HZ")


def robot_option() -> Any:
    """--robot, for a field of type str."""
    return option("The arm's host name or IP address, or sim for a simulated cell.", metavar="HOST|sim")


def cell_option() -> Any:
    """--cell of a command that connects to an arm, for a field of type Path | None."""
    default = "Default: cell.toml for a real arm; for sim, the example cell with the run's pusher."
    return option(f"The cell file, which describes the robot's setup. {default}", None, metavar="FILE")


def tracker_option() -> Any:
    """--tracker, for a field of type Literal["depth"] | None."""
    return option("Use a depth camera, with no marker, in place of the cell file's tracker.", None)


def plant_option() -> Any:
    """--plant, for a field of type tuple[str, ...]."""
    return option(
        "For sim: lasting flaws to give the simulated cell, such as pose_latency=0.3 offset_x=0.01, to rehearse "
        "`diagnose` and `fit`. An unknown name lists them all.",
        (),
        metavar="NAME=VALUE...",
    )


def lay_flat_option() -> Any:
    """--lay-flat of `import` and `scan`, for a field of type bool."""
    return option("Rest the object in the pose that has the lowest centre of mass, whichever way up it came.", False)


def com_range_option() -> Any:
    """--com-range of `import` and `scan`, for a field of type float."""
    return option(
        "Size of the region from which training draws the centre of mass, in standard deviations of the object's "
        "volume around its centroid.",
        1.0,
        within=(0.1, 10),
    )


def support_tolerance_option() -> Any:
    """--support-tolerance of `import` and `scan`, for a field of type float | None."""
    return option(
        "Points this close to the table count as resting on it [m]. Default: 0.001, or up to 0.003 for an uneven scan.",
        None,
        metavar="M",
        within=(0.0001, 0.01),
        unit="metres",
    )
