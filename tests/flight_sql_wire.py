"""Flight SQL's protobuf messages by hand, for the calls that ADBC does not make."""

import pyarrow as pa
import pyarrow.flight as flight
from flights import CALL

TYPE_PREFIX = "type.googleapis.com/arrow.flight.protocol.sql."


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def encode(*fields):
    """`fields` are (number, value), where a value is an integer, text or bytes."""
    message = b""
    for number, value in fields:
        if isinstance(value, int):
            message += varint(number << 3) + varint(value)
        else:
            body = value.encode() if isinstance(value, str) else value
            message += varint(number << 3 | 2) + varint(len(body)) + body
    return message


def decode(message):
    """The last value of each field, by number."""
    rest, fields = iter(message), {}

    def number(first):
        return first if first < 128 else first & 127 | number(next(rest)) << 7

    for first in rest:
        tag, value = number(first), number(next(rest))
        fields[tag >> 3] = bytes(next(rest) for _ in range(value)) if tag & 7 == 2 else value
    return fields


def packed(name, *fields):
    return encode((1, TYPE_PREFIX + name), (2, encode(*fields)))


def command(name, *fields):
    return flight.FlightDescriptor.for_command(packed(name, *fields))


def fetch(client, name, *fields):
    info = client.get_flight_info(command(name, *fields), CALL)
    [endpoint] = info.endpoints
    table = client.do_get(endpoint.ticket, CALL).read_all()
    assert table.schema == info.schema
    return table


def act(client, kind, body=b""):
    """The fields of an action's one answer."""
    [answer] = client.do_action(flight.Action(kind, body), CALL)
    return decode(answer.body.to_pybytes())


def prepare(client, sql):
    request = packed("ActionCreatePreparedStatementRequest", (1, sql))
    return decode(act(client, "CreatePreparedStatement", request)[2])


def update(client, name, *fields):
    """The count of rows. pyarrow sends a schema where Java sends only the descriptor."""
    writer, answers = client.do_put(command(name, *fields), pa.schema([]), CALL)
    with writer:
        writer.done_writing()
        answer = answers.read()
    return decode(answer.to_pybytes()).get(1, 0)
