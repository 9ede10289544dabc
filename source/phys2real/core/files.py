"""Reading and writing files safely: versioned JSON and TOML, and atomic writes of files and folders.

Every JSON file has a `format_version`. A `Record` reads all older versions of its kind, and refuses a newer one. Files
and folders are written under a temporary name and then renamed, so a crash or a full disk never leaves half of one.
"""

import errno
import itertools
import json
import logging
import os
import re
import shutil
import tempfile
import tomllib
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, ClassVar

import filelock
from pydantic import BaseModel, ConfigDict, ValidationError

from phys2real.core.errors import DiskFullError, InputError, Phys2RealError

MAX_TEXT_BYTES = 16 * 2**20
NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
"""The error numbers of a full disk, a full quota and a limit on the size of a file."""
_LEAST_SPACE = 2**16
"""A disk with fewer free bytes than this counts as full."""
_TAKEN = "{} already exists. Choose another {}, or move it away."
_log = logging.getLogger(__name__)


class Record(BaseModel):
    """Immutable data that refuses unknown fields and numbers that are not finite."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    FORMAT_VERSION: ClassVar[int] = 1
    """The format version of the file that holds this kind of record. Each kind counts its own."""

    @classmethod
    def migrated(cls, content: dict[str, Any], version: int) -> dict[str, Any]:
        """The content of a file of this format `version`, as today's format has it. New fields may rely on defaults."""
        return content

    def plausibility_warnings(self) -> Iterator[str]:
        """Yield a warning, with its remedy, for each value that is valid but implausible, such as a mass in grams."""
        yield from ()


def warn_if_implausible(path: Path, record: Record) -> None:
    """Log each of the `plausibility_warnings` of a record from this file."""
    for warning in record.plausibility_warnings():
        _log.warning("Warning: in %s, %s", path, warning)


def as_text(raw: bytes) -> str:
    """The text in UTF-8, -16 or -32, with or without a BOM. A byte that is none of these becomes U+FFFD."""
    return raw.decode(json.detect_encoding(raw), errors="replace")


def _first(error: ValidationError) -> Mapping[str, Any]:
    return min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")


def first_problem(error: ValidationError) -> str:
    """Pydantic's first complaint, on one line. A misspelt key is named ahead of the one that it leaves missing."""
    problem = _first(error)
    field = ".".join(str(part) for part in problem["loc"])
    message = problem["msg"].removeprefix("Value error, ")
    if problem["type"] == "extra_forbidden":
        message = "there is no such key"
    elif problem["type"] == "union_tag_not_found":
        message = f"{problem['ctx']['discriminator']} is missing"
    elif problem["type"] == "union_tag_invalid":
        context = problem["ctx"]
        message = f"{context['discriminator']} must be one of {context['expected_tags']}, not {context['tag']!r}"
    message = re.sub(r"(\d\.\d{4})\d{8,}", r"\1", message)  # a bound such as half of pi
    return f"{field}: {message}" if field else message


def remedy_for(error: ValidationError, units: Mapping[str, str], guide: str | Path) -> str:
    """A sentence that says how to fix the `first_problem` in a user's settings.

    Args:
        error: What pydantic found.
        units: The unit of each key, as a regular expression that matches the end of the dotted key, without list
            indices. The first match applies. A key that matches none has no unit.
        guide: The file that shows how to write every key.
    """
    problem = _first(error)
    kind = problem["type"]
    key = ".".join(part for part in problem["loc"] if isinstance(part, str))
    unit = next((unit for pattern, unit in units.items() if re.search(rf"\b(?:{pattern})$", key)), None)
    if kind == "extra_forbidden":
        return f"Check its spelling, and that it is under the right [heading], or above them all, as in {guide}."
    if kind in ("missing", "union_tag_not_found"):
        return f"Add it, as in {guide}."
    if kind.startswith(("greater_than", "less_than")):
        return f"Give {unit or 'a value'} within that limit, as in {guide}."
    if kind.startswith(("float_", "int_", "finite_")):
        return f"Give a plain number{f' of {unit}' if unit else ''}, as in {guide}."
    # A validator's own message already says what to do.
    return f"See {guide}." if kind == "value_error" else f"Write it as in {guide}."


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    content: dict[str, Any] = {}
    for key, value in pairs:
        if key in content:
            raise ValueError(f"{key!r} is given twice")
        content[key] = value
    return content


def read_json(path: Path, remedy: str) -> dict[str, Any]:
    """The JSON object in `path` (UTF-8, -16 or -32, with or without a BOM), less its format version."""
    return _read(path, "JSON", _parse_json, remedy)[0]


def _parse_json(raw: bytes) -> Any:
    return json.loads(raw, object_pairs_hook=_unique_keys)


def read_toml(path: Path, example: Path) -> dict[str, Any]:
    """Read a TOML file, without its format version. Keys are put in lower case, unless they name Python code.

    Those within `options`, which go to a user's own code, keep their case too.
    If it cannot be read, the message points to the `example` of such a file.
    """

    def lowered(value: Any) -> Any:
        if isinstance(value, list):
            return [lowered(item) for item in value]
        if not isinstance(value, dict):
            return value
        pairs = [(key if ":" in key else key.lower(), item) for key, item in value.items()]
        return _unique_keys([(key, item if key == "options" else lowered(item)) for key, item in pairs])

    def parse(raw: bytes) -> Any:
        return lowered(tomllib.loads(as_text(raw)))

    if path.is_dir() or not path.exists():
        raise InputError(
            f"Cannot read {path} (there is no such file). Check the path, or copy {example} there and edit it."
        )
    return _read(path, "TOML", parse, f"Write it as in {example}.")[0]


def _read(
    path: Path, language: str, parse: Callable[[bytes], Any], remedy: str, newest: int = 1
) -> tuple[dict[str, Any], int]:
    """The file's content, and its format version, which may be up to `newest`."""
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_TEXT_BYTES + 1)
        if len(raw) > MAX_TEXT_BYTES:
            raise ValueError(f"it is larger than {MAX_TEXT_BYTES >> 20} MB")
        content = parse(raw)
        if not isinstance(content, dict):
            raise ValueError(f"it holds no {language} object")
    except PermissionError as error:
        raise InputError(f"Cannot read {path} ({error.strerror}). Check its permissions.") from None
    except OSError as error:
        raise InputError(f"Cannot read {path} ({error.strerror}). {remedy}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"Cannot read {path} as {language} ({error}). {remedy}") from None

    version = content.pop("format_version", newest)
    if not isinstance(version, int) or version < 1:
        raise InputError(f"{path} has the unknown format version {version!r}. {remedy}")
    if version > newest:
        raise InputError(
            f"{path} comes from a newer release (format {version}; this one reads {newest}). Upgrade phys2real."
        )
    return content, version


def read_record[R: Record](path: Path, kind: type[R], remedy: str) -> R:
    """Read a record from a JSON file of any released format version.

    Args:
        path: The file.
        kind: The record's class.
        remedy: A sentence that ends the message if the file is missing or damaged.
    """
    content, version = _read(path, "JSON", _parse_json, remedy, kind.FORMAT_VERSION)
    try:
        record = kind.model_validate(kind.migrated(content, version))
    except ValidationError as error:
        raise InputError(f"{path} is damaged ({first_problem(error)}). {remedy}") from None
    warn_if_implausible(path, record)
    return record


def write_record(path: Path, record: Record, indent: int | None = 2) -> None:
    """Write a record as JSON, with the format version of its kind.

    Args:
        path: The file, which is replaced atomically.
        record: The record.
        indent: The JSON's indentation. None writes one line.
    """
    write_json(path, record.model_dump(), indent, record.FORMAT_VERSION)


def write_json(path: Path, content: dict[str, Any], indent: int | None = 2, version: int = 1) -> None:
    """Write a JSON object.

    Args:
        path: The file, which is replaced atomically.
        content: The object's keys and values. NaN and infinity are refused.
        indent: The JSON's indentation. None writes one line.
        version: The value of the key `format_version`, which comes first.
    """
    text = json.dumps({"format_version": version, **content}, indent=indent, allow_nan=False)
    write_whole(path, f"{text}\n".encode())


def write_whole(path: Path, content: bytes) -> None:
    """Replace `path` in one step, so that a kill or a full disk leaves the old file or the new one."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with _naming_a_full_disk(path), partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def _naming_a_full_disk(path: Path) -> Iterator[None]:
    """Raise `DiskFullError` for `path` if the block fails for want of space."""
    try:
        yield
    except OSError as error:
        # `shutil.copytree` has no error number. It lists the message of each file that failed.
        is_list = isinstance(error, shutil.Error)
        for number in NO_SPACE:
            if error.errno == number or (is_list and os.strerror(number) in str(error)):
                raise DiskFullError(number, os.strerror(number), str(path)) from None
        raise


def _nearest_existing(path: Path) -> Path:
    return next(each for each in (path, *path.absolute().parents) if os.path.lexists(each))


@contextmanager
def reserved_space(path: Path, size: int) -> Iterator[None]:
    """Hold `size` bytes on the disk that `path` is or will be on, so that they are free when the block ends.

    Raises `DiskFullError` at once if the disk lacks them. The reserve has no name, so even a kill leaves nothing.
    """
    with ExitStack() as stack:
        try:
            reserve = stack.enter_context(tempfile.TemporaryFile(dir=_nearest_existing(path)))
            os.posix_fallocate(reserve.fileno(), 0, size)
        except OSError as error:
            if error.errno in NO_SPACE:
                needed = f"; it needs {size / 1e6:.1f} MB" if size > _LEAST_SPACE else ""
                raise DiskFullError(error.errno, f"{error.strerror}{needed}", str(path)) from None
            # Otherwise this file system cannot reserve space, and only writing will tell.
        yield


def _require_space(path: Path) -> None:
    """Raise `DiskFullError` if the disk that `path` is or will be on is full."""
    with reserved_space(path, _LEAST_SPACE):
        pass


def require_writable(folder: Path, remedy: str) -> None:
    """Refuse now, before any costly work, a folder that can be neither written to nor created, or has no space."""
    nearest = _nearest_existing(folder)
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise InputError(f"Cannot write into {folder}. {remedy}")
    _require_space(folder)


def is_free(path: Path) -> bool:
    """Whether a new folder can take this path without losing anything."""
    return not os.path.lexists(path) or (path.is_dir() and not any(path.iterdir()))


def require_new_file(path: Path, option: str = "--out") -> None:
    """Refuse a path that is taken, or whose folder cannot be written to. The user gave it as `option`."""
    if os.path.lexists(path):
        raise InputError(_TAKEN.format(path, option))
    require_writable(path.parent, f"Choose another {option}.")


def require_free(folder: Path, option: str = "--out") -> None:
    """Refuse a path that holds a file, or a folder that is not empty."""
    if not is_free(folder):
        raise InputError(_TAKEN.format(folder, option))


def make_numbered_folder(stem: Path) -> Path:
    """Make the first of STEM-1, STEM-2 and so on that does not exist. No two processes can get the same one."""
    stem.parent.mkdir(exist_ok=True)
    for number in itertools.count(1):
        folder = stem.with_name(f"{stem.name}-{number}")
        with suppress(FileExistsError):
            folder.mkdir()
            break
    return folder


@contextmanager
def output_folder(out: str | Path | None, parent: str, name: str) -> Iterator[Path]:
    """Yield a free path for `new_folder`.

    Args:
        out: The path that the user gave. If None, PARENT/NAME-NUMBER is reserved until the block ends.
        parent: The folder for default paths, such as "evals".
        name: The start of a default path's name.
    """
    if out is not None:
        require_free(Path(out))
        yield Path(out)
        return
    require_writable(Path(parent), "Give --out.")
    had_parent = Path(parent).exists()
    folder = make_numbered_folder(Path(parent, name))
    try:
        yield folder
    finally:
        with suppress(OSError):  # only an empty folder can be removed
            folder.rmdir()
            if not had_parent:
                folder.parent.rmdir()


@contextmanager
def sole_user(folder: Path, refusal: str) -> Iterator[None]:
    """Refuse a folder that another process is working in. The lock dies with its process."""
    lock = filelock.FileLock(folder / ".lock", blocking=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise InputError(refusal) from None
    try:
        yield
    finally:
        lock.release()


@contextmanager
def new_folder(path: Path, replaces: Callable[[Path], bool] = lambda path: False) -> Iterator[Path]:
    """Yield a scratch folder that is renamed to `path` only if the block finishes.

    An existing folder is refused, unless it is empty or `replaces(path)` is true. A full disk raises `DiskFullError`.
    """
    if not replaces(path):
        require_free(path)
    _require_space(path)
    target = path.resolve()
    scratch = _nearest_existing(target.parent) / f".{target.name}.{uuid.uuid4().hex[:8]}.partial"
    try:
        scratch.mkdir()
    except OSError as error:
        raise InputError(f"Cannot create {path} ({error.strerror}). Choose another --out.") from None
    replaced = scratch.with_suffix(".replaced")
    try:
        with _naming_a_full_disk(path):
            yield scratch
        target.parent.mkdir(parents=True, exist_ok=True)
        if replaces(path):
            target.replace(replaced)
        if not is_free(target):
            beside = scratch.replace(make_numbered_folder(target))
            raise InputError(f"Another program has taken {path} meanwhile. These results are in {beside}.")
        scratch.replace(target)
        shutil.rmtree(replaced, ignore_errors=True)
    except Exception as error:
        if not isinstance(error, Phys2RealError):
            _require_space(path)  # a writer in C++, such as torch.save, fails without saying that the disk is full
        raise
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
