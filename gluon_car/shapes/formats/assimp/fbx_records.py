"""The record tree of a binary or text FBX file. Arrays are skipped."""

import re
import struct
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from gluon_car.base.errors import FormatError
from gluon_car.shapes.file_access import Buffer

_BINARY_SIGNATURE = b"Kaydara FBX Binary"
_BINARY_HEADER_BYTES = 27
_FIRST_64_BIT_VERSION = 7500
_SCALAR_FORMATS = {b"C": "<?", b"Y": "<h", b"I": "<i", b"L": "<q", b"F": "<f", b"D": "<d"}
# Matches a comment, an array or a token. Groups: a string, a brace, a word and a key's colon.
_TOKEN_PATTERN = re.compile(
    rb';[^\r\n]*|\*\d++\s*+\{[^{}]*+\}|"([^"]*)"|([{}])|([^\s,:{}";]++)[ \t]*+(:)?'
)


@dataclass(slots=True)
class Record:
    """A named list of values, which are numbers or bytes, with nested records."""

    name: bytes
    values: list[Any] = field(default_factory=list)
    spans: list[tuple[int, int]] = field(default_factory=list)  # of each value, in the file
    children: list[Record] = field(default_factory=list)

    def find_child(self, name: bytes) -> Record:
        """Return the first child named `name`, or an empty record."""
        return next((child for child in self.children if child.name == name), Record(name))

    def get_property(self, name: bytes, default: Any) -> Any:
        """Return the value of the entry `name` in this record's `Properties70`, or `default`."""
        for entry in self.find_child(b"Properties70").children:
            if len(entry.values) > 4 and entry.values[0] == name:
                return entry.values[4]
        return default


def is_binary(data: Buffer) -> bool:
    """Return whether `data` is a binary FBX file."""
    return data[: len(_BINARY_SIGNATURE)] == _BINARY_SIGNATURE


def parse_records(data: Buffer) -> Record:
    """Return a record whose children are the top-level records of the FBX file `data`."""
    return _parse_binary(data) if is_binary(data) else _parse_text(data)


def _parse_binary(data: Buffer) -> Record:
    version = struct.unpack_from("<I", data, _BINARY_HEADER_BYTES - 4)[0]
    header = struct.Struct("<3QB" if version >= _FIRST_64_BIT_VERSION else "<3IB")
    root, offset = Record(b""), _BINARY_HEADER_BYTES
    stack = [(root, len(data))]
    while stack:
        parent, parent_end = stack[-1]
        has_header = offset + header.size <= parent_end
        end, value_count, _, name_length = (
            header.unpack_from(data, offset) if has_header else [0] * 4
        )
        if not end:  # a null record ends a list
            offset = stack.pop()[1]
            continue
        if not offset < end <= parent_end:
            raise FormatError(
                f"corrupt or truncated FBX file: the record at offset {offset:,} ends at {end:,}, "
                f"expected {offset + 1:,} to {parent_end:,}"
            )
        offset += header.size + name_length
        record = Record(data[offset - name_length : offset])
        for _ in range(value_count):
            value, value_end = _read_binary_value(data, offset)
            record.values.append(value)
            record.spans.append((offset + 1, value_end))
            offset = value_end
        if offset > end:
            raise FormatError(
                f"corrupt FBX file: a record's values end at offset {offset:,}, "
                f"expected at most {end:,}"
            )
        parent.children.append(record)
        stack.append((record, end))
    return root


def _read_binary_value(data: Buffer, offset: int) -> tuple[Any, int]:
    """Return the value at `offset`, or None for an array, and the offset after it."""
    type_code, offset = data[offset : offset + 1], offset + 1
    if scalar_format := _SCALAR_FORMATS.get(type_code):
        return struct.unpack_from(scalar_format, data, offset)[0], offset + struct.calcsize(
            scalar_format
        )
    if type_code in (b"S", b"R"):
        end = offset + 4 + struct.unpack_from("<I", data, offset)[0]
        return data[offset + 4 : end], end
    return None, offset + 12 + struct.unpack_from("<3I", data, offset)[2]


def _parse_text(data: Buffer) -> Record:
    stack = [record := Record(b"")]
    for match in _TOKEN_PATTERN.finditer(data):
        string, brace, word, colon = match.groups()
        if colon:
            stack[-1].children.append(record := Record(word))
        elif brace == b"{":
            stack.append(record)
        elif brace and len(stack) > 1:
            stack.pop()
        elif word or string is not None:
            record.values.append(_parse_number(word) if word else string)
            record.spans.append(match.span())
    if len(stack) > 1:
        name = stack[-1].name[:40].decode(errors="replace")
        raise FormatError(
            f"corrupt or truncated FBX file: expected the closing brace of record {name!r}, "
            "got the end of the file"
        )
    return stack[0]


def _parse_number(word: bytes) -> int | float | bytes:
    for number_type in (int, float):
        with suppress(ValueError):
            return number_type(word)
    return word
