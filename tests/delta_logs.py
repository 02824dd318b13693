"""Adds to a Delta table's log what the `deltalake` package does not write, after the protocol."""

import json
import struct
import uuid
import zlib
from itertools import groupby

Z85 = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ.-:+=^!/*?&<>()[]{}@%$#"


def actions(table, kind):
    """Those of one kind, from all commits in order."""
    commits = sorted((table / "_delta_log").glob("*.json"))
    every = [json.loads(line) for commit in commits for line in commit.read_text().splitlines()]
    return [action[kind] for action in every if kind in action]


def commit(table, *new):
    (table / "_delta_log").mkdir(parents=True, exist_ok=True)
    version = len(list((table / "_delta_log").glob("*.json")))
    (table / "_delta_log" / f"{version:020}.json").write_text("\n".join(map(json.dumps, new)))


def with_features(*features):
    lists = {"readerFeatures": features, "writerFeatures": features}
    return {"protocol": {"minReaderVersion": 3, "minWriterVersion": 7, **lists}}


def z85(data):
    words = struct.unpack(f">{-(-len(data) // 4)}I", data + bytes(-len(data) % 4))
    return "".join(Z85[word // 85**place % 85] for word in words for place in range(4, -1, -1))


def bitmap(rows):
    """A portable Roaring bitmap, with at most 4,096 rows in each block of 65,536."""
    blocks = [(high, list(low)) for high, low in groupby(sorted(rows), lambda row: row >> 16)]
    head = struct.pack("<II", 12346, len(blocks))
    head += b"".join(struct.pack("<HH", high, len(low) - 1) for high, low in blocks)
    start, body = len(head) + 4 * len(blocks), b""
    for _, low in blocks:
        head += struct.pack("<I", start + len(body))
        body += struct.pack(f"<{len(low)}H", *(row & 0xFFFF for row in low))
    return struct.pack("<IQI", 1681511377, 1, 0) + head + body


def delete_rows(table, add, rows, storage):
    """Gives the file of `add` a deletion vector: inline (i), in the table (u) or at a path."""
    data, name = bitmap(rows), uuid.uuid4()
    vector = {"sizeInBytes": len(data), "cardinality": len(rows)}
    if storage == "i":
        vector |= {"storageType": "i", "pathOrInlineDv": z85(data)}
    else:
        file = table / f"deletion_vector_{name}.bin" if storage == "u" else storage
        checksum = struct.pack(">I", zlib.crc32(data))
        file.write_bytes(b"\1" + struct.pack(">I", len(data)) + data + checksum)
        kind, place = ("u", z85(name.bytes)) if storage == "u" else ("p", file.as_uri())
        vector |= {"storageType": kind, "pathOrInlineDv": place, "offset": 1}
    remove = {"path": add["path"], "dataChange": True, "deletionTimestamp": 1}
    new = {"add": add | {"deletionVector": vector}}
    commit(table, with_features("deletionVectors"), {"remove": remove}, new)
