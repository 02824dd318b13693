"""Nothing runs for ever: a query answers, or a kill, a cancel or a deadline ends it on every node.

What is stopped here would run far longer than `SOON`, so that ending within it proves the stop.
"""

import socket
import struct
from functools import reduce
from threading import Thread

import psutil
import pyarrow.flight as flight
import pytest
from flight_sql_wire import encode
from support import DEADLINE_SECONDS, Cluster, Proxy, eventually, execute, free_port
from watched import (
    ENDLESS,
    FLIGHT_ERRORS,
    GROUPS,
    GROUPS_ANSWER,
    SMALL_BUFFERS,
    SPREAD,
    WIDE,
    Query,
    assert_is_wide_answer,
    count_in_state,
    in_background,
    wait_for_workers,
    write_table,
)

SOON = 60


def start(cluster, data):
    coordinator = cluster.serve("--data", data, "--workers", 0)
    workers = [cluster.worker(coordinator) for _ in range(2)]
    wait_for_workers(coordinator, 2)
    return [coordinator, *workers]


@pytest.fixture(scope="module")
def nodes(data):
    """A test that may leave a thread spinning, if it fails, starts nodes of its own."""
    with Cluster() as cluster:
        yield start(cluster, data)


@pytest.fixture(scope="module")
def long_table(tmp_path_factory):
    return write_table(tmp_path_factory.mktemp("long"), rows=240_000)


def cpu_seconds(nodes):
    return sum(sum(psutil.Process(node.process.pid).cpu_times()[:2]) for node in nodes)


def wait_until_working(nodes, seconds):
    before = cpu_seconds(nodes)
    eventually(lambda: cpu_seconds(nodes) > before + seconds, "the work to be under way", SOON)


def wait_until_at_rest(nodes):
    """No task, no memory, and no thread that works on unseen."""

    def is_at_rest(node):
        is_empty = node.is_idle() and not node.status()["memory_bytes"]
        return is_empty and psutil.Process(node.process.pid).cpu_percent(0.2) < 10

    for node in nodes:
        eventually(lambda node=node: is_at_rest(node), f"{node.url} to come to rest", SOON)


class BareCall:
    """A Flight call in HTTP/2 by hand. Unlike gRPC's own client, it never enforces its timeout."""

    DATA, HEADERS, RST_STREAM, SETTINGS, PING = 0, 1, 3, 4, 6
    END_STREAM, ACK, END_HEADERS = 1, 1, 4
    CANCEL = 8
    MAX_FRAME_BYTES = 16_384

    def __init__(self, node, method, message, timeout=None):
        self._socket = socket.create_connection(("127.0.0.1", node.port), SOON)
        self._socket.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
        self._send(self.SETTINGS, 0, b"", stream=0)
        headers = {
            ":method": "POST",
            ":scheme": "http",
            ":authority": "127.0.0.1",
            ":path": f"/arrow.flight.protocol.FlightService/{method}",
            "content-type": "application/grpc",
            "te": "trailers",
        } | ({"grpc-timeout": timeout} if timeout else {})
        literals = (f"\0{chr(len(k))}{k}{chr(len(v))}{v}" for k, v in headers.items())
        self._send(self.HEADERS, self.END_HEADERS, "".join(literals).encode())
        body = struct.pack(">BI", 0, len(message)) + message
        assert len(body) < 65_536, "the message must fit the first window"
        for at in range(0, len(body), self.MAX_FRAME_BYTES):
            self._send(self.DATA, 0, body[at : at + self.MAX_FRAME_BYTES])
        self._send(self.DATA, self.END_STREAM, b"")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._socket.close()

    def _send(self, kind, flags, payload, stream=1):
        head = len(payload).to_bytes(3) + struct.pack(">BBI", kind, flags, stream)
        self._socket.sendall(head + payload)

    def cancel(self):
        self._send(self.RST_STREAM, 0, self.CANCEL.to_bytes(4))

    def ended(self):
        """A future that is done when the server ends the call. Meanwhile, pings are answered."""
        return in_background(self._read_to_the_end)

    def _read_to_the_end(self):
        with self._socket.makefile("rb") as frames:
            while True:
                length, kind, flags, stream = struct.unpack(">3sBBI", frames.read(9))
                payload = frames.read(int.from_bytes(length))
                if stream and (kind == self.RST_STREAM or flags & self.END_STREAM):
                    return
                if kind in (self.SETTINGS, self.PING) and not flags & self.ACK:
                    self._send(kind, self.ACK, payload if kind == self.PING else b"", stream=0)


def test_a_chain_of_150_joins_answers(cluster, tpch):
    server = cluster.serve("--data", tpch)
    joins = " ".join(
        f"LEFT JOIN nation t{n + 1} ON t{n + 1}.n_nationkey = t{n}.n_nationkey + 1"
        for n in range(150)
    )
    counts = ", ".join(f"count(t{n}.n_name) AS c{n}" for n in [0, 20, 150])
    rows = in_background(server.sql, f"SELECT {counts} FROM nation t0 {joins}")
    assert rows.result(DEADLINE_SECONDS) == [{"c0": 25, "c20": 5, "c150": 0}]


NEVER = "a.n * b.n = -1 - a.k * b.n"
# Each has one batch that takes very long, and yields nothing meanwhile.
SPINNERS = {
    "nested-loop join": f"SELECT count(*) FROM t a JOIN t b ON {NEVER}",
    "hash join": f"SELECT count(*) FROM t a JOIN t b ON a.k / 100 = b.k / 100 AND {NEVER}",
    "median": "SELECT max(m) FROM (SELECT median(n) OVER (ORDER BY n) AS m FROM t)",
}


@pytest.mark.parametrize("operator", SPINNERS)
def test_an_operator_is_killed_in_the_middle_of_a_batch(cluster, long_table, operator):
    nodes = start(cluster, long_table)
    query = Query(nodes[0], SPINNERS[operator], "SET datafusion.execution.batch_size = 131072")
    rows = query.start()
    wait_until_working(nodes, 3)
    nodes[0].sql(f"KILL QUERY '{query.id}'")
    with pytest.raises(flight.FlightError, match="cancelled"):
        rows.result(SOON)
    wait_until_at_rest(nodes)
    assert nodes[0].sql(SPREAD, "SELECT max(k) AS k FROM t") == [{"k": 99}]


def test_thirty_nested_coalesces_answer(cluster):
    server = cluster.serve()
    nested = reduce(lambda inner, n: f"coalesce({inner}, nullif(x, {n}))", range(30), "y")
    table = "(VALUES (0, NULL), (1, NULL), (2, 7), (NULL, NULL)) AS v(x, y)"
    rows = in_background(server.sql, f"SELECT {nested} AS v FROM {table} ORDER BY x")
    # If each level doubled the expression, this would take all of the machine's memory.
    memory = psutil.Process(server.process.pid).memory_info
    eventually(lambda: rows.done() or memory().rss > 2 << 30, "the answer", SOON)
    assert rows.done(), "planning takes gigabytes"
    assert [row["v"] for row in rows.result()] == [0, 1, 7, None]


# Minutes of planning, which is far from linear in the depth of calls.
DEEP_CALLS = "upper(lower(" * 450 + "{}" + "))" * 450
SLOW_TO_PLAN = f"SELECT 'slow' AS tag, {DEEP_CALLS.format('s')} AS v FROM t"
PLAN_SLOWLY = flight.FlightDescriptor.for_command(SLOW_TO_PLAN)


def slow_statement(server):
    """Its row in SHOW QUERIES."""

    def find():
        return [row for row in server.sql("SHOW QUERIES") if "'slow'" in row["sql"]]

    [row] = eventually(find, "the statement to be listed", SOON)
    return row


def test_a_statement_is_listed_and_killed_while_it_is_planned(cluster, data):
    server = cluster.serve("--data", data)
    planned = in_background(server.connect().get_flight_info, PLAN_SLOWLY)
    wait_until_working([server], 1)
    server.sql(f"KILL QUERY '{slow_statement(server)['id']}'")
    with pytest.raises(flight.FlightError, match="cancelled"):
        planned.result(SOON)
    wait_until_at_rest([server])
    assert slow_statement(server)["state"] == "cancelled"


def test_planning_stops_when_its_client_cancels_the_call(cluster, data):
    server = cluster.serve("--data", data)
    with BareCall(server, "GetFlightInfo", PLAN_SLOWLY.serialize()) as call:
        call.ended()
        wait_until_working([server], 1)
        call.cancel()
        wait_until_at_rest([server])


def test_planning_stops_at_the_deadline_of_its_call(cluster, data):
    server = cluster.serve("--data", data)
    with BareCall(server, "GetFlightInfo", PLAN_SLOWLY.serialize(), timeout="1S") as call:
        call.ended().result(SOON)
        wait_until_at_rest([server])
    assert slow_statement(server)["state"] in ["cancelled", "failed"]


def test_planning_stops_at_the_query_timeout(cluster, data):
    server = cluster.serve("--data", data)
    client = server.connect()
    execute(client, "SET flightx.query_timeout = '500ms'")
    rows = in_background(execute, client, SLOW_TO_PLAN)
    with pytest.raises(FLIGHT_ERRORS, match="query_timeout"):
        rows.result(SOON)
    wait_until_at_rest([server])


@pytest.mark.parametrize("name", ["flightx.query_timeout", "flightx.client_timeout"])
def test_a_timeout_is_off_until_it_is_set(nodes, name):
    def after(*statements):
        return nodes[0].sql(*statements, f"SHOW {name}")[0]["value"]

    on = f"SET {name} = '1h'"
    assert after() == after(on, f"SET {name} = 'off'") == after(on, f"RESET {name}") == "off"
    assert after(on) != "off"
    assert nodes[0].sql(on, SPREAD, GROUPS) == GROUPS_ANSWER
    with pytest.raises(FLIGHT_ERRORS, match="soon"):
        nodes[0].sql(f"SET {name} = 'soon'")


def test_the_query_timeout_ends_a_query_whose_client_only_waits(nodes):
    timeouts = ["SET flightx.client_timeout = '500ms'", "SET flightx.query_timeout = '2s'"]
    rows = Query(nodes[0], ENDLESS, *timeouts).start()
    with pytest.raises(FLIGHT_ERRORS, match="query_timeout"):
        rows.result(SOON)
    wait_until_at_rest(nodes)


@pytest.mark.parametrize("name", ["query_timeout", "client_timeout"])
def test_either_timeout_ends_a_query_whose_client_has_stopped_reading(nodes, name):
    query = Query(nodes[0], WIDE, *SMALL_BUFFERS, f"SET flightx.{name} = '2s'")
    reader = query.open()
    eventually(lambda: query.report()["state"] == "failed", "the query to fail", SOON)
    wait_until_at_rest(nodes)
    assert name in query.report()["error"]
    with pytest.raises(FLIGHT_ERRORS, match=name):
        reader.read_all()


def test_a_query_stops_at_the_deadline_of_its_call(nodes):
    query = Query(nodes[0], ENDLESS)
    with pytest.raises(flight.FlightTimedOutError):
        query.client.do_get(query.ticket, flight.FlightCallOptions(timeout=1)).read_all()
    wait_until_at_rest(nodes)


def test_a_deadline_holds_even_if_the_client_does_not_enforce_it(nodes):
    query = Query(nodes[0], ENDLESS)
    with BareCall(nodes[0], "DoGet", encode((1, query.ticket.ticket)), timeout="1S") as call:
        call.ended().result(SOON)
        wait_until_at_rest(nodes)
    assert query.report()["state"] in ["cancelled", "failed"]


def test_clients_that_have_stopped_reading_keep_nobody_out(cluster, data):
    server = cluster.serve("--data", data, "--max-queries", 2, "--queue-timeout", f"{SOON}s")
    stalled = []
    for _ in range(3):
        query = Query(server, WIDE, *SMALL_BUFFERS)
        reader = query.open()
        stalled.append((query, reader, reader.read_chunk().data))
    assert server.sql(SPREAD, GROUPS) == GROUPS_ANSWER
    for _, reader, first in stalled:
        assert_is_wide_answer([first, *(chunk.data for chunk in reader)])
    wait_until_at_rest([server])


def test_a_page_crosses_a_link_of_50_kilobytes_a_second(cluster, data):
    coordinator = cluster.serve("--data", data, "--workers", 0)
    _, proxy = cluster.worker_behind_proxy(coordinator)
    wait_for_workers(coordinator, 1)
    proxy.bytes_per_second = 50_000
    # One row is one page, which takes longer than a connection may be silent.
    sql = "SELECT repeat(s, 80000) AS pad FROM t WHERE n = 7"
    rows = Query(coordinator, sql, "SET flightx.compression = 'none'").start()
    assert rows.result(SOON) == [{"pad": "00000007" * 80_000}]
    assert 640_000 < proxy.bytes_from_server < 2 * 640_000


class ClosedProxy(Proxy):
    """Refuses connections until it is opened."""

    def __init__(self, port):
        super().__init__(port)
        self.stop()
        self._listener = socket.socket()
        self._listener.bind(("127.0.0.1", 0))
        self.url = f"grpc://127.0.0.1:{self._listener.getsockname()[1]}"

    def open(self):
        self._listener.listen()
        Thread(target=self._accept, daemon=True).start()


def test_a_worker_that_the_others_cannot_reach_is_set_aside_until_they_can(cluster, data):
    coordinator, *_ = start(cluster, data)
    port = free_port()
    proxy = ClosedProxy(port)
    cluster.started.append(proxy)
    cluster.worker(coordinator, "--listen", f"127.0.0.1:{port}", "--advertise", proxy.url)
    wait_for_workers(coordinator, 3)

    assert coordinator.sql(SPREAD, GROUPS) == GROUPS_ANSWER
    states = {row["name"]: row["state"] for row in coordinator.sql("SHOW WORKERS")}
    assert states == {"worker-1": "active", "worker-2": "active", "worker-3": "unreachable"}
    coordinator.logged(r"worker-3.*reach|reach.*worker-3")
    meanwhile = Query(coordinator, GROUPS)
    assert meanwhile.start().result() == GROUPS_ANSWER
    assert meanwhile.report()["attempt"] == 1

    proxy.open()
    eventually(lambda: count_in_state(coordinator, "WORKERS", "active") == 3, "its return")
    afterwards = Query(coordinator, GROUPS)
    assert afterwards.start().result() == GROUPS_ANSWER
    assert max(fragment["tasks"] for fragment in afterwards.report()["fragments"]) == 3


def nested(pattern, levels, innermost):
    for level in range(levels):
        innermost = pattern.format(inner=innermost, level=level)
    return innermost


def test_deep_calls_keep_their_values_and_names(nodes):
    deep = nested("abs({inner} - 1)", 90, "n")
    sql = f"SELECT {deep}, sum({deep}) AS total FROM t WHERE n = 100 GROUP BY {deep}"
    [row] = nodes[0].sql(SPREAD, sql)
    assert list(row.values()) == [10, 10]
    assert next(iter(row)).startswith("abs(" * 90)


def test_ctes_that_each_read_the_one_before_twice_are_answered(nodes):
    link = ", c{0} AS (SELECT a.n FROM c{1} a JOIN c{1} b ON a.n = b.n)"
    links = "".join(link.format(n + 1, n) for n in range(20))
    sql = f"WITH c0 AS (SELECT value AS n FROM range(3)){links} SELECT sum(n) AS n FROM c20"
    assert nodes[0].sql(sql) == [{"n": 3}]


COLUMNS = ", ".join(f"n + {n}" for n in range(17))
DOUBLED = nested("SELECT n + n AS n FROM ({inner})", 26, "SELECT n FROM t")
VIEW = "CREATE OR REPLACE VIEW v{0} AS SELECT n FROM v{1} UNION ALL SELECT n FROM v{1}"
EXPLOSIVE = {
    "nested too deeply": [
        f"SELECT {nested('CAST({inner} BETWEEN 0 AND {level} AS INT)', 26, 'n')} FROM t"
    ],
    "250000 terms": [f"SELECT * FROM ({DOUBLED}) WHERE n > 3"],
    "CUBE has too many": [f"SELECT count(*) FROM t GROUP BY CUBE ({COLUMNS})"],
    "too many operators": [
        "CREATE VIEW v0 AS SELECT 1 AS n",
        *(VIEW.format(n + 1, n) for n in range(22)),
    ],
}


@pytest.mark.parametrize("cause", EXPLOSIVE)
def test_a_plan_that_would_double_at_every_level_is_refused(nodes, cause):
    with pytest.raises(FLIGHT_ERRORS, match=cause):
        nodes[0].sql(*EXPLOSIVE[cause])


def test_a_long_in_list_keeps_its_nulls(nodes):
    values = ", ".join(str(3 * n) for n in range(1000))
    count = "SELECT count(*) AS c FROM t WHERE {}"
    for condition, rows in [
        (f"n IN ({values}, NULL)", 1000),
        (f"nullif(n, 3) IN ({values})", 999),
        (f"(n IN ({values}, NULL)) IS NULL AND n < 3000", 2000),
    ]:
        assert nodes[0].sql(SPREAD, count.format(condition)) == [{"c": rows}]
