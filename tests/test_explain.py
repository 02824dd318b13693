"""EXPLAIN in its three formats, the figures of EXPLAIN ANALYZE, and each of its verdicts."""

import json
import random
import re
import subprocess
from xml.etree import ElementTree

import pyarrow as pa
import pyarrow.flight as flight
import pyarrow.parquet as pq
import pytest
from support import Cluster, eventually, execute

WORKERS, FILES, ROWS, GROUPS = 3, 6, 60_000, 50
SETTINGS = ["SET flightx.min_split_size = '0'", "SET flightx.drivers = '2'"]
SMALL_BUFFERS = [
    "SET flightx.output_buffer_size = '256KiB'",
    "SET flightx.exchange_buffer_size = '256KiB'",
]
STAR = "SELECT name, sum(id) AS total FROM facts JOIN dim ON facts.g = dim.g GROUP BY name"
SHUFFLE = "SELECT max(n), max(p) FROM (SELECT count(*) OVER (PARTITION BY {}) AS n, p FROM facts)"
HOSTILE = 'a"]; x -> y [label=<<b>&amp;\\N\\"\x1b[2J\nFragment 9'


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    """A coordinator, and the proxies through which each of its workers sends its pages."""
    folder = tmp_path_factory.mktemp("explain")
    (folder / "facts").mkdir()
    noise = random.Random(5)
    for file in range(FILES):
        ids = range(file, ROWS, FILES)
        facts = {
            "id": ids,
            "g": [n // FILES % GROUPS for n in ids],
            "hot": [0 if n % 10 else n for n in ids],
            # Half of it compresses.
            "p": [noise.randbytes(50) + bytes(50) for _ in ids],
        }
        pq.write_table(pa.table(facts), folder / "facts" / f"{file}.parquet")
    dim = {"g": range(GROUPS), "name": [f"n{g % 10}" for g in range(GROUPS)], HOSTILE: [0] * GROUPS}
    pq.write_table(pa.table(dim), folder / "dim.parquet")
    with Cluster() as cluster:
        server = cluster.serve("--workers", "0", "--data", folder, "--ui", "127.0.0.1:0")
        yield server, [cluster.worker_behind_proxy(server)[1] for _ in range(WORKERS)]


@pytest.fixture
def server(nodes):
    return nodes[0]


@pytest.fixture
def proxies(nodes):
    yield nodes[1]
    for proxy in nodes[1]:
        proxy.bytes_per_second = None


def explain(server, options, query, *settings):
    [row] = server.sql(*SETTINGS, *settings, f"EXPLAIN {options} {query}")
    assert list(row) == ["plan"]
    return row["plan"]


def analyze(server, query, *settings):
    return json.loads(explain(server, "(ANALYZE, FORMAT JSON)", query, *settings))


def walk(operator):
    yield operator
    for child in operator["children"]:
        yield from walk(child)


def operators(report, name, detail=""):
    found = (operator for fragment in report["fragments"] for operator in walk(fragment["plan"]))
    return [each for each in found if each["name"] == name and detail in each["detail"]]


def drawn(dot):
    """The texts of the nodes and of the edges, as Graphviz itself reads them."""
    svg = subprocess.run(["dot", "-Tsvg"], input=dot.encode(), capture_output=True, check=True)
    assert svg.stderr == b""
    groups = ElementTree.fromstring(svg.stdout).findall(".//{*}g[@class]")
    return [
        [[text.text for text in g.findall("{*}text")] for g in groups if g.get("class") == kind]
        for kind in ["node", "edge"]
    ]


def test_the_three_formats_show_the_same_plan(server):
    text = explain(server, "", STAR)
    assert text == explain(server, "(TYPE DISTRIBUTED)", STAR)
    assert text == explain(server, "(TYPE DISTRIBUTED, FORMAT TEXT)", STAR)
    assert re.findall(r"^Fragment.*", text, re.MULTILINE) == [
        "Fragment 0 [SINGLE]  1 task",
        "Fragment 1 [HASH]  3 tasks x 2 drivers",
        "Fragment 2 [SOURCE]  3 tasks x 2 drivers",
        "Fragment 3 [SOURCE]  3 tasks x 2 drivers",
    ]
    assert "distribution = BROADCAST]" in text and "TableScan[facts, 6 files]" in text
    assert "Verdict" not in text and "rows" not in text

    fragments = json.loads(explain(server, "(TYPE DISTRIBUTED, FORMAT JSON)", STAR))["fragments"]
    keys = ["id", "type", "tasks", "sources", "output_partitioning"]
    assert [[fragment[key] for key in keys] for fragment in fragments] == [
        [0, "SINGLE", 1, [1], "SINGLE"],
        [1, "HASH", 3, [2], "SINGLE"],
        [2, "SOURCE", 3, [3], "HASH"],
        [3, "SOURCE", 3, [], "BROADCAST"],
    ]
    assert not any("stats" in fragment for fragment in fragments)
    labels = [f"{o['name']}[{o['detail']}]" for f in fragments for o in walk(f["plan"])]
    assert re.findall(r"^[ │├└─]+(\w+\[.*\])$", text, re.MULTILINE) == labels

    boxes, arrows = drawn(explain(server, "(TYPE DISTRIBUTED, FORMAT GRAPHVIZ)", STAR))
    assert sorted(boxes) == sorted([label] for label in labels)
    assert len(arrows) == len(boxes) - 1
    assert sorted(filter(None, arrows)) == [["BROADCAST []"], ["HASH [name]"], ["SINGLE []"]]


def test_names_and_literals_stay_text(server):
    column = '"' + HOSTILE.replace('"', '""') + '"'
    query = f"SELECT {column}, count(*) FROM dim WHERE name <> '{HOSTILE}' GROUP BY {column}"
    visible = HOSTILE.replace("\x1b", r"\u{1b}").replace("\n", r"\n")

    text = explain(server, "ANALYZE", query)
    assert f"keys = [{visible}]" in text and f"name != {visible}" in text
    assert "\x1b" not in text and "\nFragment 9" not in text

    report = json.loads(explain(server, "(FORMAT JSON)", query))
    assert report["fragments"][0]["output_layout"][0] == HOSTILE

    boxes, arrows = drawn(explain(server, "(FORMAT GRAPHVIZ)", query))
    assert len(boxes) == sum(1 for f in report["fragments"] for _ in walk(f["plan"]))
    assert len(arrows) == len(boxes) - 1
    assert [f"Aggregate[PARTIAL, keys = [{visible}]]"] in boxes


def test_analyze_gathers_every_operator_from_every_worker(server):
    report = analyze(server, STAR)
    for name, detail, rows in [
        ("TableScan", "facts", ROWS),
        ("TableScan", "dim", GROUPS),
        ("RemoteSource", "[3]", GROUPS * WORKERS),
        ("HashJoin", "", ROWS),
        ("Aggregate", "FINAL", 10),
    ]:
        [operator] = operators(report, name, detail)
        assert operator["stats"]["rows"] == rows, operator
        assert operator["stats"]["cpu_ms"] > 0 or name == "RemoteSource", operator
    assert all("stats" in o for f in report["fragments"] for o in walk(f["plan"]))

    scanning = report["fragments"][2]["stats"]
    assert len({task["node"] for task in scanning["task_stats"]}) == WORKERS
    assert [task["input_rows"] for task in scanning["task_stats"]] == [20_000 + GROUPS] * WORKERS
    assert scanning["peak_memory_bytes"] > 0
    for stats in (fragment["stats"] for fragment in report["fragments"]):
        shares = stats["busy_ms"] + stats["blocked_on_input_ms"] + stats["blocked_on_output_ms"]
        # Unlike a sum over drivers, the shares cannot exceed the time that passed.
        assert 0 < shares == pytest.approx(stats["wall_ms"]) and shares <= report["elapsed_ms"] + 1
        assert stats["state"] == "finished" and stats["waiting_for_core_ms"] <= stats["busy_ms"]


def test_an_operator_that_keeps_no_count_shows_none(server):
    assert re.search(r"1 row.*\n +└─ Values\n", explain(server, "ANALYZE", "SELECT 1"))


def test_analyze_accounts_for_each_exchange(server):
    report = analyze(server, SHUFFLE.format("id"), *SMALL_BUFFERS)
    consumer, producer = (fragment["stats"] for fragment in report["fragments"][-2:])
    [local] = [o["stats"]["exchange"] for o in operators(report, "LocalExchange", "HASH")]
    for exchange in [producer, local]:
        assert exchange["output_rows"] == ROWS
        assert 100 * ROWS < exchange["output_bytes"] < 200 * ROWS
        assert exchange["buffer_limit_bytes"] == 256 * 1024
        assert exchange["output_pages"] > exchange["output_bytes"] / exchange["buffer_limit_bytes"]
        peak = exchange["buffer_peak_bytes"] / exchange["buffer_limit_bytes"]
        assert 0 <= exchange["buffer_fill_median"] <= exchange["buffer_fill_p95"] <= peak + 0.01
        assert 0 < peak < 2 and exchange["buffer_bytes"] == 0
    assert local["network_bytes"] == 0
    # One lane in three stays on its own worker.
    assert producer["network_bytes"] == pytest.approx(producer["output_bytes"] * 2 / 3, rel=0.1)

    matrix = [task["rows_by_consumer"] for task in producer["task_stats"]]
    assert [sum(row) for row in matrix] == [ROWS // WORKERS] * WORKERS
    received = [task["input_rows"] for task in consumer["task_stats"]]
    assert [sum(column) for column in zip(*matrix, strict=True)] == received
    assert report["verdict"]["skew"] == []


def test_the_text_has_the_same_figures_and_verbose_adds_the_tasks(server):
    text = explain(server, "ANALYZE", SHUFFLE.format("id"))
    size, share = r"[\d.]+ \w*B", r"\d+%"
    for line in [
        rf"Time: [\d.]+ m?s: busy {share}, blocked on input {share}, blocked on output {share}",
        rf"Input: 20,000 to 20,000 rows per task; peak memory {size}",
        rf"Output: 60,000 rows in \d+ pages, {size} in memory, [\d.]+ MiB on the network",
        rf"60,000 rows in \d+ pages, {size} in memory, 0 B on the network",
        rf"fill of the 32.0 MiB buffer: median {share}, p95 {share}, peak {share}",
        r"TableScan\[facts, 6 files\]  60,000 rows, [\d.]+ m?s \(estimated 60,000\)",
    ]:
        assert re.search(rf"^[ │├└─]+{line}$", text, re.MULTILINE), f"no {line} in:\n{text}"
    assert text.split("\n\n")[-1].startswith("Verdict: ") and "Task 0" not in text

    scanning = explain(server, "ANALYZE VERBOSE", SHUFFLE.format("id")).split("\n\n")[-2]
    assert re.findall(r"Task (\d) on .* 20,000 rows in", scanning) == ["0", "1", "2"]
    matrix = re.findall(r"producer \d +([\d,]+) +([\d,]+) +([\d,]+)", scanning)
    assert [sum(int(cell.replace(",", "")) for cell in row) for row in matrix] == [20_000] * 3


def test_a_limit_that_ends_tasks_early_loses_no_statistics(server):
    query = "SELECT a.id, b.p FROM facts a JOIN facts b ON a.g = b.g LIMIT 10 OFFSET 5"
    report = analyze(server, query, *SMALL_BUFFERS)
    assert (report["state"], report["fragments"][0]["stats"]["output_rows"]) == ("finished", 10)
    for fragment in report["fragments"]:
        assert len(fragment["stats"]["task_stats"]) == fragment["tasks"]
        assert fragment["stats"]["state"] == "finished"
        assert all("stats" in operator for operator in walk(fragment["plan"]))
    build, probe = (scan["stats"]["rows"] for scan in operators(report, "TableScan"))
    assert build == ROWS and 0 < probe <= ROWS
    [join] = operators(report, "HashJoin")
    assert 15 <= join["stats"]["rows"] < ROWS and join["stats"]["cpu_ms"] > 0


@pytest.mark.parametrize("compression", ["none", "lz4"])
def test_network_bytes_are_the_bytes_at_the_sockets(server, proxies, compression):
    def carried():
        return sum(proxy.bytes_from_server + proxy.bytes_to_server for proxy in proxies)

    before = carried()
    report = analyze(server, SHUFFLE.format("id"), f"SET flightx.compression = '{compression}'")
    counted = carried() - before
    reported = sum(fragment["stats"]["network_bytes"] for fragment in report["fragments"])
    assert report["network_bytes"] == reported == pytest.approx(counted, rel=0.05)
    assert (counted < 60 * ROWS) == (compression == "lz4")


def test_the_verdict_names_a_busy_fragment_and_its_operator(server):
    # The work lies in the middle of the plan, above the scan and below the root.
    query = """SELECT max(md5(repeat(md5(total::text), 1000)))
        FROM (SELECT sum(id) AS total FROM facts WHERE id < 1500 GROUP BY id)"""
    report = analyze(server, query)
    assert [fragment["type"] for fragment in report["fragments"]] == ["SINGLE", "HASH", "SOURCE"]
    verdict = report["verdict"]
    assert (verdict["bottleneck"], verdict["fragment"]) == ("fragment", 1), verdict
    assert re.match("Fragment 1 is the bottleneck.* Aggregate", verdict["text"])


def test_the_verdict_names_a_slow_network(server, proxies):
    for proxy in proxies:
        proxy.bytes_per_second = 400_000
    verdict = analyze(server, "SELECT p FROM facts", "SET flightx.compression = 'none'")["verdict"]
    assert (verdict["bottleneck"], verdict["fragment"]) == ("network", 1), verdict
    assert "network is the bottleneck" in verdict["text"]


@pytest.mark.parametrize(
    ("buffer", "cause"), [("256KiB", "buffer was full for"), ("2GiB", "waited to be read")]
)
def test_the_verdict_names_a_slow_client(server, buffer, cause):
    with server.connect() as client:
        for setting in [*SETTINGS, f"SET flightx.output_buffer_size = '{buffer}'"]:
            execute(client, setting)
        query = f"SELECT {', '.join(f'p AS p{n}' for n in range(8))} FROM facts"
        info = client.get_flight_info(flight.FlightDescriptor.for_command(query))
        path = f"/api/queries/{json.loads(info.app_metadata)['query_id']}"
        reader = client.do_get(info.endpoints[0].ticket)

        def is_blamed():
            verdict = server.api(path)["verdict"]
            return verdict and verdict["bottleneck"] == "client" and cause in verdict["text"]

        eventually(is_blamed, "the client to be blamed")
        # The work that is left must not outweigh the wait, however slow the machine.
        so_far = server.api(path)["elapsed_ms"]
        eventually(lambda: server.api(path)["elapsed_ms"] > 2000 + 3 * so_far, "a long wait")
        assert reader.read_all().num_rows == ROWS
    eventually(lambda: server.api(path)["state"] == "finished", "the query to end")
    assert is_blamed(), server.api(path)["verdict"]


def test_the_verdict_names_a_skewed_partition(server):
    report = analyze(server, SHUFFLE.format("hot"))
    consumer, producer = report["fragments"][-2:]
    fullest = max(consumer["stats"]["task_stats"], key=lambda task: task["input_rows"])
    [skew] = report["verdict"]["skew"]
    assert skew.startswith(f"Partition {fullest['task']} of fragment {producer['id']}'s output")
    assert "[hot]" in skew and "93% of the 60,000 rows" in skew
    assert skew in explain(server, "ANALYZE", SHUFFLE.format("hot"))


def test_analyze_of_a_failing_query_is_an_error_and_plain_explain_runs_nothing(server):
    query = "SELECT sum(1 / (id - 7)) FROM facts"
    assert "TableScan" in explain(server, "", query)
    with pytest.raises(pa.ArrowException, match="(?i)divide by zero"):
        explain(server, "ANALYZE", query)
    with pytest.raises(pa.ArrowException, match="(?i)GRAPHVIZ"):
        explain(server, "(FORMAT YAML)", query)
