"""From a command's config class to its command-line parser and to its Python function.

`core/options.py` shows how a config class declares its options. The options that only commands share are at the end
of this module.
"""

import difflib
import inspect
import os
import textwrap
from collections.abc import Callable, Iterator
from dataclasses import MISSING, Field, dataclass, field, fields, make_dataclass
from functools import reduce
from operator import or_
from pathlib import Path
from types import NoneType, UnionType
from typing import (
    Annotated,
    Any,
    ClassVar,
    Literal,
    Protocol,
    TextIO,
    TypeAliasType,
    Union,
    cast,
    get_args,
    get_origin,
    overload,
)

import numpy as np
from pydantic import InstanceOf, TypeAdapter, ValidationError

from phys2real.core.errors import InputError
from phys2real.core.options import Options, flag_of, option, spec_of
from phys2real.viewer.serving import DEFAULT_PORT, LOOPBACK

_PLAIN_TYPES = {
    bool: "True or False",
    int: "a whole number",
    float: "a number",
    str: "a string",
    Path: "a path",
    NoneType: "None",
}
"""The types that can be typed on a command line, besides literals and tuples, and their names in messages."""


@dataclass(frozen=True)
class CommandConfig(Options):
    """The base of each command's config class, whose docstring is the command's summary in `--help`."""

    LISTED_FIRST: ClassVar[tuple[str, ...]] = ()
    """Fields that `--help` lists straight after the required ones. The rest follow in their order of declaration."""

    def main(self, stdout: TextIO) -> None:
        """Do the command's work, and print its results to `stdout`."""
        raise NotImplementedError


def _alternatives(kind: Any) -> Iterator[Any]:
    """The members of a union, or else the type itself, with aliases resolved."""
    if isinstance(kind, TypeAliasType):
        yield from _alternatives(kind.__value__)
    elif get_origin(kind) in (Union, UnionType):
        for member in get_args(kind):
            yield from _alternatives(member)
    else:
        yield kind


def _is_plain(kind: Any) -> bool:
    return kind in _PLAIN_TYPES or get_origin(kind) in (Literal, tuple)


def _in_help_order(config: type[CommandConfig], interface: str) -> list[Field[Any]]:
    offered = [each for each in fields(config) if spec_of(each).only in (None, interface)]
    rank = {name: index for index, name in enumerate(config.LISTED_FIRST)}
    return sorted(offered, key=lambda each: -1 if each.default is MISSING else rank.get(each.name, len(rank)))


def parser_class(config: type[CommandConfig]) -> type:
    """A dataclass with the config's command-line options, for tyro to parse. `config_from` converts the result."""
    import tyro  # the Python functions need not wait for it

    declarations = []
    for each in _in_help_order(config, "command line"):
        spec = spec_of(each)
        kind = reduce(or_, filter(_is_plain, _alternatives(each.type)))
        default = False if each.default is True else each.default
        name = None if spec.positional else flag_of(each).removeprefix("--")
        details = tyro.conf.arg(name=name, help=spec.help, metavar=spec.metavar, help_behavior_hint=_hint(default))
        markers = (details, tyro.conf.Positional) if spec.positional else (details,)
        declarations.append((each.name, Annotated[kind, *markers], field(default=default)))
    namespace = {"__doc__": inspect.getdoc(config)}
    return make_dataclass(config.__name__, declarations, namespace=namespace, kw_only=True)


def _hint(default: Any) -> str:
    """What `--help` adds to an option's text. If the default is empty, that text itself says what this means."""
    if default is MISSING:
        return "(required)"
    return "" if default is None or default is False or default in ((), "") else f"Default: {default}."


def config_from[Config: CommandConfig](config: type[Config], parsed: object) -> Config:
    """The config with the values of a parsed `parser_class`."""
    negated = {each.name for each in fields(config) if each.default is True}
    return config(**{name: not value if name in negated else value for name, value in vars(parsed).items()})


class PythonFunction[**Keywords, Result](Protocol):
    """A command as a Python function, as editors and type checkers see it.

    The first overload shows the config's fields. The second admits what `python_function` converts, such as a string
    for a path.
    """

    @overload
    def __call__(self, *arguments: Keywords.args, **keywords: Keywords.kwargs) -> Result: ...
    @overload
    def __call__(self, *arguments: Any, **keywords: Any) -> Result: ...


def python_function[**Keywords, Config: CommandConfig, Result](
    config: Callable[Keywords, Config], method: Callable[[Config], Result]
) -> PythonFunction[Keywords, Result]:
    """A public function that takes the config's fields as its arguments, and calls `method` on that config.

    Fields that are declared before `KW_ONLY` may be given by position. Where the command line takes a name or a path,
    Python also takes any path-like object, and where it takes several values, Python takes one or any sequence. An
    unknown, missing or ill-typed argument raises `InputError`. `help` and `inspect.signature` show every option.
    """
    config_class = cast(type[Config], config)
    declared = {each.name: each for each in _in_help_order(config_class, "python")}
    signature = inspect.Signature(
        [
            inspect.Parameter(
                each.name,
                inspect.Parameter.KEYWORD_ONLY if each.kw_only else inspect.Parameter.POSITIONAL_OR_KEYWORD,
                default=inspect.Parameter.empty if each.default is MISSING else each.default,
            )
            for each in sorted(declared.values(), key=lambda each: bool(each.kw_only))
        ]
    )
    name = method.__name__

    def call(*arguments: Any, **keywords: Any) -> Result:
        for keyword in keywords:
            if keyword not in declared:
                raise InputError(_unknown_keyword(name, keyword, declared))
        try:
            given = signature.bind(*arguments, **keywords).arguments
        except TypeError as error:
            raise InputError(f"{name}(): {error}. See help(phys2real.{name}).") from None
        made = config_class(**{keyword: _converted(declared[keyword], value) for keyword, value in given.items()})
        made.check()
        return method(made)

    call.__name__ = call.__qualname__ = name
    call.__module__ = method.__module__
    call.__doc__ = _documented(method, [declared[keyword] for keyword in signature.parameters])
    vars(call)["__signature__"] = signature.replace(return_annotation=method.__annotations__["return"])
    return call


def _unknown_keyword(function: str, keyword: str, declared: dict[str, Field[Any]]) -> str:
    spellings = {flag_of(each).removeprefix("--").replace("-", "_"): name for name, each in declared.items()}
    spellings |= {name: name for name in declared}
    close = difflib.get_close_matches(keyword, spellings, n=1)
    remedy = f"Did you mean {spellings[close[0]]!r}?" if close else f"See help(phys2real.{function})."
    return f"{function}() has no option {keyword!r}. {remedy}"


def _converted(declared: Field[Any], value: Any) -> Any:
    """A Python argument as the field's own type, or an `InputError` that says what the field takes."""
    kinds = list(_alternatives(declared.type))
    for kind in kinds:
        try:
            return _as_type(kind, value)
        except (ValidationError, TypeError):
            continue
    expected = " or ".join(_described(kind) for kind in kinds if kind is not NoneType)
    if unit := spec_of(declared).unit:
        expected += f", in {unit}"
    raise InputError(f"{declared.name} must be {expected}, not {value!r:.80}.")


def _as_type(kind: Any, value: Any) -> Any:
    if get_origin(kind) is tuple:
        member, *others = get_args(kind)
        values = [value] if isinstance(value, str | os.PathLike | int | float) else list(value)
        if others != [...] and len(values) != 1 + len(others):
            raise TypeError
        return tuple(_as_type(member, each) for each in values)
    if kind in (str, Path):
        return kind(os.fsdecode(value))
    checked: Any = kind if _is_plain(kind) or get_origin(kind) else Annotated[kind, InstanceOf()]
    return TypeAdapter(checked).validate_python(value.item() if isinstance(value, np.generic) else value, strict=True)


def _described(kind: Any) -> str:
    members = get_args(kind)
    if get_origin(kind) is Literal:
        return f"one of {', '.join(map(repr, members))}"
    if get_origin(kind) is tuple:
        single = _described(members[0])
        return f"{single}, or a list of them" if ... in members else f"{len(members)} finite numbers"
    return _PLAIN_TYPES.get(kind) or ("a function" if get_origin(kind) else f"a {kind.__name__}")


def _documented(function: Callable[..., object], declared: list[Field[Any]]) -> str:
    """The function's docstring, with an `Args:` section that holds each option's help."""
    wrapper = textwrap.TextWrapper(110, " " * 4, " " * 8, break_on_hyphens=False)
    entries = []
    for each in declared:
        text = spec_of(each).help
        if each.default is True:
            text = f"If False: {text[0].lower()}{text[1:]}"
        entries.append(wrapper.fill(f"{each.name}: {text}"))
    description, heading, raised = (inspect.getdoc(function) or "").partition("\n\nRaises:")
    return "\n".join([f"{description}\n\nArgs:", *entries]) + heading + raised


def json_option() -> Any:
    """--json, for a field of type bool. In Python, a result's `to_json` gives the same object."""
    return option("Print one JSON object in place of the summary.", False, only="command line")


def host_option() -> Any:
    """--host, for a field of type str. With --port, it comes last in a config class."""
    return option(
        "The address of the browser page. With any but the default, anyone on the network can use the page.",
        LOOPBACK,
        metavar="ADDRESS",
    )


def port_option() -> Any:
    """--port, for a field of type int."""
    return option("The browser page's port. If it is busy, the next free one is used.", DEFAULT_PORT)


def folder_option(contents: str, parent: str) -> Any:
    """--out of a command whose default is a numbered folder in `parent`, for a field of type Path | None."""
    return option(f"A new folder for {contents}. Default: {parent}/NAME-NUMBER.", None, metavar="DIR")


def object_argument(remark: str = "") -> Any:
    """The positional OBJECT, for a field of type str. A `remark` ends its help."""
    text = f"An object folder, or a built-in object: tblock or hammer. {remark}"
    return option(text.strip(), metavar="OBJECT", positional=True)


def logs_argument(folders: str = "") -> Any:
    """The positional LOG..., for a field of type tuple[Path, ...]. `folders` says which folders may be given too."""
    text = f"Push logs: CSV files with the columns t, object_x, object_y, object_yaw, pusher_x and pusher_y. {folders}"
    return option(text.strip(), metavar="LOG...", positional=True)


def pusher_radius_option(fallback: str = "the run's") -> Any:
    """--pusher-radius of a command that reads push logs, for a field of type float | None."""
    default = f"Default: that of the `deploy` or `eval` that wrote the logs, or else {fallback}."
    return option(f"Radius of the pusher in the logs [m]. {default}", None, metavar="M")


def logged_mass_option() -> Any:
    """--mass of a command that reads push logs, for a field of type float | None."""
    return option(
        "The object's mass in these logs [kg]. With it, a logged force gives the table's friction; without it, only "
        "mass times friction.",
        None,
        metavar="KG",
        unit="kilograms",
    )


def trained_setup_argument() -> Any:
    """The positional RUN of a command that compares logs with a run's simulation, for a field of type str."""
    return option(
        "A run folder, or a shipped run: any, tblock or hammer. An object folder stands for a run with the default "
        "domain randomisation.",
        metavar="RUN",
        positional=True,
    )


def logged_speed_option() -> Any:
    """--speed, for a field of type float | None."""
    return option("The `speed` that your own program gave the controller. Default: the run's.", None, metavar="M/S")


def logged_rate_option() -> Any:
    """--rate, for a field of type float | None."""
    return option("The `rate` that it gave. The folders of `deploy` and `eval` record both.", None, metavar="HZ")


def logged_object_option() -> Any:
    """--object of a command that reads push logs, for a field of type str | None."""
    return option(
        "The object that was pushed, for a run that can push any. Folders from `deploy` or `eval` name their own.",
        None,
        metavar="OBJECT",
    )


def logged_name_option() -> Any:
    """--name of a command that reads push logs, for a field of type str | None."""
    return option(
        "In logs of several objects: the name of the one whose pushes are used. Default: the object's own name.",
        None,
        metavar="NAME",
    )


def on_result_option(remark: str) -> Any:
    """The Python keyword on_result, for a field of type Callable[..., Any] | None. `remark` ends its help."""
    return option(f"A function that is called with the result as soon as there is one, {remark}.", None, only="python")
