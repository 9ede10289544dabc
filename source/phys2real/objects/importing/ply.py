"""Parsing the vertices and polygons of a PLY file. A damaged file raises `ValueError` or `LookupError`.

Three libraries were tried, and each fails on files that users have:

- meshio 5.3 cannot read a binary file whose faces have a colour or texture coordinates, as MeshLab writes them. It also
  refuses `vertex_index` and any third element, and never returns if the file is cut off between two lines of its
  header.
- trimesh needs every face to have the same number of corners.
- Open3D can crash on a damaged file.
"""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_TYPES = {"char": "i1", "uchar": "u1", "short": "i2", "ushort": "u2", "int": "i4", "uint": "u4"}
_TYPES |= {"float": "f4", "double": "f8"}
_TYPES |= {np.dtype(code).name: code for code in _TYPES.values()}
_BYTE_ORDERS = {"ascii": "=", "binary_little_endian": "<", "binary_big_endian": ">"}


class _Property(NamedTuple):
    name: str
    kind: np.dtype
    count_kind: np.dtype | None
    """For a list, the type of its length. None for a single value."""


@dataclass
class _Element:
    name: str
    rows: int
    properties: list[_Property] = field(default_factory=list)


class _Column(NamedTuple):
    values: NDArray
    """The values of all the rows, one after another."""
    counts: NDArray[np.int64]
    """The number of values in each row."""


def _read_header(header: str) -> tuple[list[_Element], bool]:
    """Parse the header into its elements, and whether the body is text. All numbers of a text are read as doubles."""
    lines = [line.split() for line in header.lower().splitlines()]
    (encoding,) = (words[1] for words in lines if words[:1] == ["format"])

    def kind(name: str) -> np.dtype:
        return np.dtype(float if encoding == "ascii" else _BYTE_ORDERS[encoding] + _TYPES[name])

    elements: list[_Element] = []
    for words in lines:
        match words:
            case ["element", name, rows]:
                elements.append(_Element(name, int(rows)))
            case ["property", "list", count_type, value_type, name]:
                elements[-1].properties.append(_Property(name, kind(value_type), kind(count_type)))
            case ["property", value_type, name]:
                elements[-1].properties.append(_Property(name, kind(value_type), None))
    return elements, encoding == "ascii"


def _read_row(body: bytes, offset: int, element: _Element) -> tuple[list[NDArray], int]:
    """The values of each property, and the offset of the next row."""
    row = []
    for each in element.properties:
        count = 1
        if each.count_kind is not None:
            (stated,) = np.frombuffer(body, each.count_kind, 1, offset)
            if not 0 <= stated <= len(body):
                raise ValueError
            count = int(stated)
            offset += each.count_kind.itemsize
        row.append(np.frombuffer(body, each.kind, count, offset))
        offset += count * each.kind.itemsize
    return row, offset


def _read_like_rows(body: bytes, offset: int, element: _Element) -> tuple[list[_Column], int] | None:
    """Read all of an element's rows at once. Returns None unless their lists all have the first row's lengths."""
    first_row, end_of_first = _read_row(body, offset, element)
    end = offset + element.rows * (end_of_first - offset)
    if end > len(body):
        return None
    fields: list[tuple] = []
    for each, values in zip(element.properties, first_row, strict=True):
        if each.count_kind is not None:
            fields.append((f"{each.name} count", each.count_kind))
        fields.append((each.name, each.kind, values.shape))
    rows = np.frombuffer(body, np.dtype(fields), element.rows, offset)
    columns = []
    for each, values in zip(element.properties, first_row, strict=True):
        if each.count_kind is not None and (rows[f"{each.name} count"] != len(values)).any():
            return None
        columns.append(_Column(rows[each.name].ravel(), np.full(element.rows, len(values))))
    return columns, end


def _read_each_row(body: bytes, offset: int, element: _Element) -> tuple[list[_Column], int]:
    rows = []
    for _ in range(element.rows):
        row, offset = _read_row(body, offset, element)
        rows.append(row)
    by_property = zip(*rows, strict=True)
    return [_Column(np.concatenate(lists), np.array(list(map(len, lists)))) for lists in by_property], offset


def read_polygons(content: bytes) -> tuple[NDArray[np.float64], NDArray[np.int64], NDArray[np.int64]]:
    """Returns the vertices (n, 3), each polygon's number of corners, and all polygons' vertex indices in a row."""
    header, body = re.split(rb"(?i)[\r\n]end_header[ \t]*(?:\r\n|\r|\n)", content, maxsplit=1)
    elements, is_text = _read_header(header.decode(errors="replace"))
    if is_text:
        body = np.fromstring(body.replace(b",", b"."), sep=" ").tobytes()

    found: dict[tuple[str, str], _Column] = {}
    offset = 0
    for element in elements:
        if element.rows > 0 and element.properties:
            columns, offset = _read_like_rows(body, offset, element) or _read_each_row(body, offset, element)
            for each, column in zip(element.properties, columns, strict=True):
                found[element.name, each.name] = column
    if not found:
        return np.empty((0, 3)), np.empty(0, int), np.empty(0, int)
    vertices = np.column_stack([found["vertex", axis].values for axis in "xyz"]).astype(float)
    no_faces = _Column(np.empty(0, int), np.empty(0, int))
    faces = found.get(("face", "vertex_indices"), found.get(("face", "vertex_index"), no_faces))
    return vertices, faces.counts, faces.values.astype(np.int64)
