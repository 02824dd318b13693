"""The few protobuf messages of Flight SQL that the package sends, which pyarrow does not have."""

from collections.abc import Iterator

_TYPE_PREFIX = "type.googleapis.com/arrow.flight.protocol.sql."
_NUMBER = 0
_BYTES = 2

Fields = dict[int, int | str | bytes]


def encode(fields: Fields) -> bytes:
    message = b""
    for number, value in fields.items():
        if isinstance(value, int):
            message += _varint(number << 3 | _NUMBER) + _varint(value)
        else:
            body = value.encode() if isinstance(value, str) else value
            message += _varint(number << 3 | _BYTES) + _varint(len(body)) + body
    return message


def pack(kind: str, fields: Fields) -> bytes:
    """A message inside an `Any`, as commands and the bodies of actions are."""
    return encode({1: _TYPE_PREFIX + kind, 2: encode(fields)})


def bytes_at(message: bytes, number: int) -> bytes:
    return next((it for at, it in _decode(message) if at == number and isinstance(it, bytes)), b"")


def number_at(message: bytes, number: int) -> int:
    return next((it for at, it in _decode(message) if at == number and isinstance(it, int)), 0)


def _varint(number: int) -> bytes:
    digits = bytearray()
    while number >= 0x80:
        digits.append(number & 0x7F | 0x80)
        number >>= 7
    digits.append(number)
    return bytes(digits)


def _read_varint(message: bytes, start: int) -> tuple[int, int]:
    """The number, and where it ends."""
    end = start
    while message[end] & 0x80:
        end += 1
    digits = enumerate(message[start : end + 1])
    return sum((digit & 0x7F) << (7 * place) for place, digit in digits), end + 1


def _decode(message: bytes) -> Iterator[tuple[int, int | bytes]]:
    position = 0
    while position < len(message):
        tag, position = _read_varint(message, position)
        value, position = _read_varint(message, position)
        if tag & 7 == _BYTES:
            yield tag >> 3, message[position : position + value]
            position += value
        else:
            yield tag >> 3, value
