"""Parquet files that mislead a reader: by their statistics, their footers or their types."""

import math
import uuid
from datetime import date
from decimal import Decimal

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

NAN = math.nan
FIRST = "0a0b0c0d-1111-2222-3333-444455556666"
SECOND = "f0000000-0000-0000-0000-00000000000f"


def write(lake, name, *files, **options):
    """Writes one file for each dictionary of columns, and returns the first one's path."""
    (lake.folder / name).mkdir()
    for number, columns in enumerate(files):
        pq.write_table(pa.table(columns), lake.folder / name / f"{number}.parquet", **options)
    return lake.folder / name / "0.parquet"


def table(lake, name, *files, **options):
    write(lake, name, *files, **options)
    lake.register(name)


def duckdb_table(lake, name, query):
    (lake.folder / name).mkdir()
    duckdb.sql(f"COPY ({query}) TO '{lake.folder / name}/0.parquet'")
    lake.register(name)


def edit_footer(path, old, new):
    data = path.read_bytes()
    start = len(data) - 8 - int.from_bytes(data[-8:-4], "little")
    assert data[start:].count(old) == 1
    footer = data[start:-8].replace(old, new)
    path.write_bytes(data[:start] + footer + len(footer).to_bytes(4, "little") + b"PAR1")


def give_old_bounds(path, true_min, true_max, old_min, old_max):
    """Leaves the one column of a file with only the first pair of bounds, as parquet-mr 1.8 did.

    In Thrift's compact form, a field begins with how far its number is from the last one's. The
    first pair are fields 1 and 2, the count of NULLs is 3, and the later pair are 5 and 6.
    """

    def binary(step, value):
        return bytes([step << 4 | 8, len(value)]) + value

    data = path.read_bytes()
    later_pair = b"\x00" + binary(2, true_max) + binary(1, true_min)
    start = data.rindex(later_pair) - 1
    first_pair = binary(1, true_max) + binary(1, true_min)
    if data[:start].endswith(first_pair):
        start -= len(first_pair)
    end = data.index(b"\x00", data.rindex(later_pair) + len(later_pair))
    edit_footer(path, data[start:end], binary(1, old_max) + binary(1, old_min) + b"\x16\x00")


def damage_row_group(path, group):
    """After this, a query that does not skip the row group fails."""
    chunk = pq.read_metadata(path).row_group(group).column(0)
    start = chunk.dictionary_page_offset or chunk.data_page_offset
    data = bytearray(path.read_bytes())
    data[start : start + 8] = b"\xff" * 8
    path.write_bytes(data)


@pytest.fixture(params=["false", "true"], ids=["filter above", "filter inside"])
def either_filter(request, lake):
    lake.run(f"SET datafusion.execution.parquet.pushdown_filters = {request.param}")


@pytest.mark.usefixtures("either_filter")
@pytest.mark.parametrize("width", [pa.float32(), pa.float64()], ids=str)
@pytest.mark.parametrize(
    "layout",
    [
        {"row_group_size": 2},
        {"write_page_index": True, "data_page_size": 1, "write_batch_size": 2},
    ],
    ids=["row groups", "pages"],
)
def test_bounds_hide_no_nan(lake, width, layout):
    values = pa.array([3, NAN, 3, 3, 9, 8, 1, None], width)
    table(lake, "t", {"id": range(8), "v": values}, use_dictionary=False, **layout)
    lake.expect("SELECT id FROM t WHERE v <> 3", 1, 4, 5, 6)
    lake.expect("SELECT id FROM t WHERE v > 100", 1)
    lake.expect("SELECT id FROM t WHERE v > 100 AND id < 4", 1)
    lake.expect("SELECT id FROM t WHERE v > 100 OR v < 2", 1, 6)
    lake.expect("SELECT id FROM t WHERE v NOT IN (1, 3, 8, 9)", 1)
    lake.expect("SELECT id FROM t WHERE v = CAST('NaN' AS DOUBLE)", 1)
    lake.expect("SELECT id FROM t WHERE v < 4", 0, 2, 3, 6)
    lake.expect("SELECT id FROM t WHERE v = 3 AND id < 2 LIMIT 2", 0)


def test_nan_is_the_greatest_value_and_a_join_key(lake):
    values = [float(n) for n in range(20_000, 0, -1)] + [NAN]
    table(lake, "t", {"id": range(len(values)), "v": values}, row_group_size=2000)
    table(lake, "wanted", {"v": [NAN]})
    lake.run("SET flightx.drivers = 1")
    lake.expect("SELECT id FROM t ORDER BY v DESC NULLS LAST LIMIT 2", 20_000, 0, ordered=True)
    lake.expect("SELECT isnan(max(v)), min(v) FROM t", (True, 1))
    lake.expect("SELECT id FROM t JOIN wanted ON t.v = wanted.v", 20_000)


def test_bounds_of_floats_still_skip_row_groups(lake):
    path = write(lake, "t", {"v": [1.0, 2.0, 5.0, 6.0, 8.0, 9.0]}, row_group_size=2)
    damage_row_group(path, 0)
    damage_row_group(path, 2)
    lake.register("t")
    lake.expect("SELECT v FROM t WHERE v = 5", 5)
    lake.expect("SELECT v FROM t WHERE v IN (5, 6)", 5, 6)
    lake.expect("SELECT v FROM t WHERE v > 4 AND v < 7", 5, 6)
    assert "0.parquet" in lake.error("SELECT v FROM t WHERE v > 4")


def test_both_zeros_are_found(lake):
    duckdb_table(lake, "minus", "SELECT -(n % 10)::DOUBLE AS v FROM range(1000) r(n)")
    duckdb_table(lake, "plus", "SELECT (n % 10)::FLOAT AS v FROM range(1000) r(n)")
    for name in ["minus", "plus"]:
        for test in ["= 0", "= -0.0", "IN (0, 11, 12, 13, 14)", "BETWEEN 0 AND -0.0"]:
            lake.expect(f"SELECT count(*) FROM {name} WHERE v {test}", 100)


def test_decimal_bounds_in_the_order_of_signed_bytes_are_ignored(lake):
    values = pa.array([Decimal("1.00"), Decimal("2.00")], pa.decimal128(4, 2))
    path = write(lake, "t", {"v": values})
    one, two = (100).to_bytes(2, "big"), (200).to_bytes(2, "big")
    give_old_bounds(path, one, two, old_min=two, old_max=one)
    lake.register("t")
    lake.expect("SELECT v FROM t WHERE v > 1", 2)
    lake.expect("SELECT v FROM t WHERE v = 1", 1)
    lake.expect("SELECT min(v), max(v) FROM t", (1, 2))


def test_unsigned_bounds_in_signed_order_are_ignored(lake):
    path = write(lake, "t", {"v": pa.array([1, 2**32 - 2], pa.uint32())})
    small, large = (1).to_bytes(4, "little"), (2**32 - 2).to_bytes(4, "little")
    give_old_bounds(path, small, large, old_min=large, old_max=small)
    lake.register("t")
    lake.expect("SELECT v FROM t WHERE v = 1", 1)
    lake.expect("SELECT min(v), max(v) FROM t", (1, 2**32 - 2))


@pytest.mark.parametrize("total", [0, 1, 50])
def test_the_row_groups_decide_how_many_rows_a_file_has(lake, total):
    path = write(lake, "t", {"id": [1, 2, 3]})
    # The total, which Thrift doubles, comes just before the list of one row group.
    edit_footer(path, b"\x16\x06\x19\x1c", bytes([0x16, 2 * total, 0x19, 0x1C]))
    lake.register("t")
    lake.expect("SELECT id FROM t", 1, 2, 3)
    lake.expect("SELECT count(*) FROM t", 3)


@pytest.mark.usefixtures("either_filter")
def test_an_interval_keeps_its_months(lake):
    spans = "VALUES (1, INTERVAL '14 months 2 days 3.5 seconds'), (2, NULL), (3, INTERVAL '1 day')"
    nested = "[span] AS spans, {'inside': span} AS pair"
    duckdb_table(lake, "t", f"SELECT *, {nested} FROM ({spans}) v(id, span)")
    whole = pa.MonthDayNano([14, 2, 3_500_000_000])
    lake.expect("SELECT span, spans[1], pair.inside FROM t WHERE id = 1", (whole,) * 3)
    lake.expect("SELECT id FROM t WHERE span IS NULL", 2)
    lake.expect("SELECT id FROM t WHERE span > INTERVAL '1 year'", 1)
    lake.expect("SELECT id FROM t WHERE pair.inside > INTERVAL '1 year'", 1)
    later = "CAST(TIMESTAMP '2025-01-01' + span AS DATE)"
    lake.expect(f"SELECT {later} FROM t", date(2026, 3, 3), None, date(2025, 1, 2))


@pytest.mark.parametrize(
    "values",
    [
        pa.array([True, None, False, True]),
        pa.array([Decimal("1.50"), None, Decimal("-2.25")]),
        pa.array([b"ab", None, b"cd"], pa.binary(2)),
        pa.array([7, None, 7]),
    ],
    ids=lambda values: str(values.type),
)
def test_a_category_of_any_type_is_read(lake, values):
    category = values.dictionary_encode()
    table(lake, "t", {"v": category, "s": pa.StructArray.from_arrays([category], ["v"])})
    lake.expect("SELECT v, s.v FROM t", *((value, value) for value in values.to_pylist()))


@pytest.mark.usefixtures("either_filter")
def test_struct_fields_are_united_in_any_letter_case(lake):
    def columns(name, value):
        who = {name: value, "home": {name: value}}
        by_key = pa.array([[("k", who)]] * 2, pa.map_(pa.string(), pa.array([who]).type))
        return {"who": [who, None], "all": [[who], []], "by_key": by_key}

    table(lake, "t", columns("userid", 1), columns("userId", 2))
    lake.expect("SELECT who.userid, who.home.USERID FROM t", (1, 1), (2, 2), *[(None, None)] * 2)
    lake.expect("SELECT who FROM t WHERE who.userid = 2", {"userid": 2, "home": {"userid": 2}})
    lake.expect('SELECT "all"[1].userid FROM t', 1, 2, None, None)
    lake.expect("SELECT by_key['k'].userid FROM t", 1, 1, 2, 2)


@pytest.mark.usefixtures("either_filter")
def test_a_struct_field_may_differ_in_both_case_and_type(lake):
    table(lake, "t", {"s": [{"price": Decimal("1.25")}]}, {"s": [{"Price": 2}, {"Price": 3}]})
    lake.expect("SELECT s.price FROM t WHERE s.price < 3", Decimal("1.25"), 2)


def test_fields_that_one_struct_tells_apart_by_case_stay_apart(lake):
    table(lake, "t", {"s": [{"id": 1, "ID": 2}]}, {"s": [{"ID": 3}]})
    lake.expect("SELECT s['id'], s['ID'] FROM t", (1, 2), (None, 3))


@pytest.mark.usefixtures("either_filter")
def test_a_file_without_values_has_no_say_in_a_conflict_of_types(lake):
    nulls = pa.array([None], pa.float64())
    table(
        lake,
        "t",
        {"id": [1], "note": nulls, "tags": nulls},
        {"id": [2], "note": ["x"], "tags": [["y"]]},
        {"id": pa.array([], pa.string()), "note": pa.array([], pa.list_(pa.int8()))},
    )
    lake.expect("SELECT id, note, tags FROM t", (1, None, None), (2, "x", ["y"]))
    lake.expect("SELECT id FROM t WHERE note = 'x'", 2)
    lake.expect("SELECT id FROM t WHERE note IS NULL", 1)
    lake.expect("SELECT count(note), max(note), max(id) FROM t", (1, "x", 2))
    lake.expect("SELECT note FROM t ORDER BY note LIMIT 1", "x")


def test_a_file_without_values_still_widens_a_type(lake):
    table(lake, "t", {"v": pa.array([1], pa.int32())}, {"v": pa.array([None], pa.int64())})
    assert lake.run("SELECT v FROM t").schema.types == [pa.int64()]


def test_a_conflict_between_values_names_their_files(lake):
    write(lake, "t", {"v": pa.array([None], pa.bool_())}, {"v": [1]}, {"v": ["x"]})
    error = lake.error(f"SELECT * FROM '{lake.folder}/t'")
    assert "1.parquet" in error and "2.parquet" in error


@pytest.fixture(params=["DuckDB", "pyarrow"])
def uuids(request, lake):
    if request.param == "DuckDB":
        rows = f"VALUES (1, UUID '{FIRST}'), (2, UUID '{SECOND}'), (3, NULL)"
        duckdb_table(lake, "t", f"FROM ({rows}) v(id, u)")
    else:
        values = pa.array([uuid.UUID(FIRST).bytes, uuid.UUID(SECOND).bytes, None], pa.uuid())
        table(lake, "t", {"id": [1, 2, 3], "u": values})


@pytest.mark.usefixtures("uuids")
def test_a_uuid_is_compared_with_text(lake):
    lake.expect(f"SELECT id FROM t WHERE u = '{FIRST}'", 1)
    lake.expect(f"SELECT id FROM t WHERE '{FIRST.upper()}' < u", 2)
    lake.expect(f"SELECT id FROM t WHERE u = UUID '{SECOND}'", 2)
    lake.expect(f"SELECT id FROM t WHERE u IN ('{FIRST}', '{SECOND}')", 1, 2)
    lake.expect(f"SELECT id FROM t WHERE u BETWEEN '{FIRST}' AND '{FIRST}'", 1)
    lake.expect(f"SELECT id FROM t WHERE u IS DISTINCT FROM '{FIRST}'", 2, 3)
    lake.expect("SELECT id FROM t WHERE u LIKE '0a0b0c0d-%'", 1)
    lake.expect(f"SELECT u <> '{FIRST}' FROM t", False, True, None)
    lake.expect(f"SELECT u IS DISTINCT FROM UUID '{FIRST}' FROM t", False, True, True)
    lake.expect(f"SELECT CASE u WHEN '{FIRST}' THEN id END FROM t", 1, None, None)
    assert "'nonsense' is not a UUID" in lake.error("SELECT id FROM t WHERE u = 'nonsense'")


@pytest.mark.usefixtures("uuids")
def test_a_uuid_is_joined_with_text(lake):
    lake.table("texts", u=[SECOND.upper(), None], n=[7, 8])
    lake.expect("SELECT id, n FROM t JOIN texts ON t.u = texts.u", (2, 7))
    lake.expect("SELECT id, n FROM t JOIN texts USING (u)", (2, 7))
    lake.expect("SELECT id FROM t WHERE u IN (SELECT u FROM texts)", 2)
    lake.expect("SELECT n FROM texts WHERE u IN (SELECT u FROM t)", 7)
    lake.expect("SELECT id FROM t WHERE EXISTS (SELECT 1 FROM texts WHERE texts.u = t.u)", 2)


@pytest.mark.usefixtures("uuids")
def test_a_uuid_is_sixteen_bytes_until_it_is_cast(lake):
    [returned] = lake.run("SELECT u FROM t").schema.types
    assert getattr(returned, "storage_type", returned) == pa.binary(16)
    lake.expect("SELECT CAST(u AS VARCHAR) FROM t", FIRST, SECOND, None)
    lake.expect("SELECT id FROM t WHERE CAST(CAST(u AS VARCHAR) AS UUID) = u", 1, 2)
    lake.expect("SELECT TRY_CAST('nonsense' AS UUID) IS NULL", True)
