"""The web UI in a real browser against a real server, and the routes beside it."""

import base64
import json
import re
from contextlib import contextmanager

import browsing
import pyarrow as pa
import pyarrow.flight as flight
import pyarrow.parquet as pq
import pytest
from browsing import MARKUP, UI, stage, visiting
from playwright.sync_api import expect
from support import DEADLINE_SECONDS, Cluster, eventually, execute
from watched import NARROW_WINDOW

ROWS = 48_000
SETTINGS = [
    "SET flightx.min_split_size = '0'",
    "SET flightx.drivers = '2'",
    "SET flightx.join_distribution = 'partitioned'",
    "SET flightx.output_buffer_size = '512KiB'",
    "SET flightx.exchange_buffer_size = '512KiB'",
    "SET flightx.page_size = '32KiB'",
    "SET datafusion.execution.batch_size = 128",
]
# Far more bytes than the buffers and the HTTP/2 windows hold.
JOIN = "SELECT name, p FROM facts JOIN dim USING (g)"
TOKEN = "a-token-nobody-may-see"

browser = browsing.browser


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ui")
    facts = pa.table({"g": [n % 500 for n in range(ROWS)], "p": [b"x" * 4000] * ROWS})
    # Without Arrow's metadata and a dictionary, each row really holds its bytes.
    options = {"row_group_size": ROWS // 8, "use_dictionary": False, "compression": "zstd"}
    pq.write_table(facts, folder / "facts.parquet", **options)
    for copy in range(1000, 1600):
        (part := folder / "many" / f"copy={copy}").mkdir(parents=True)
        (part / "0.parquet").hardlink_to(folder / "facts.parquet")
    dim = pa.table({"g": range(500), "name": map(str, range(500)), MARKUP: range(500)})
    pq.write_table(dim, folder / "dim.parquet")
    return folder


@pytest.fixture(scope="module")
def server(data):
    with Cluster() as cluster:
        yield cluster.serve("--data", data, "--table", f"<b>bold={data}/dim.parquet", *UI)


@pytest.fixture
def page(browser, server):
    with visiting(browser, server) as page:
        yield page


@contextmanager
def paused(server, query, *settings):
    """A running query whose reader reads nothing until it is told to."""
    with server.connect(generic_options=NARROW_WINDOW) as client:
        for setting in [*SETTINGS, *settings]:
            execute(client, setting)
        info = client.get_flight_info(flight.FlightDescriptor.for_command(query))
        options = flight.FlightCallOptions(timeout=3 * DEADLINE_SECONDS)
        reader = client.do_get(info.endpoints[0].ticket, options)
        try:
            yield json.loads(info.app_metadata)["query_id"], reader
        finally:
            reader.cancel()


def label_of(rows):
    """A count below 100,000 as the page shows it: 9,360, or 14.4K from five digits on."""
    hundreds = (rows + 50) // 100
    return f"{rows:,}" if rows < 10_000 else f"{hundreds / 10:g}K"


def test_a_paused_reader_fills_every_gauge_and_resuming_clears_them(page, server):
    with paused(server, JOIN) as (query_id, reader):
        page.goto("/")
        page.locator(".queries", has_text="Running").get_by_role("link", name=query_id).click()
        root, join, build, probe = (stage(page, fragment) for fragment in range(4))
        expect(probe).to_contain_text("Scan facts")
        expect(build.locator(".badge")).to_have_text("finished")
        for waiting in [root, join, probe]:
            expect(waiting.locator(".badge")).to_have_text("backpressured")
            expect(waiting.get_by_role("meter")).to_have_attribute(
                "aria-valuenow", re.compile(r"^([89]\d|100)$")
            )
        expect(page.locator(".verdict h2")).to_have_text("The client is the bottleneck")

        def thickness(fragment):
            return float(page.get_attribute(f'[data-edge="{fragment}"]', "stroke-width"))

        assert thickness(3) > 4 * thickness(2)
        probe.click()
        expect(page.locator(".detail h2")).to_contain_text("Fragment 3")
        expect(page.locator(".heat td")).to_have_count(2 * 2)
        # The top of the chart is a full buffer.
        expect(page.locator(".chart .line")).to_have_attribute("d", re.compile(r" 1?\d\.\dh0$"))
        assert server.api(f"/api/queries/{query_id}")["progress"] < 0.9

        assert sum(chunk.data.num_rows for chunk in reader) == ROWS
    expect(page.locator(".heading .badge")).to_have_text("finished")
    expect(page.locator(".stage .badge")).to_have_text(["finished"] * 4)
    expect(page.locator('.stage [role=meter][aria-valuenow="0"]')).to_have_count(4)
    expect(page.locator(".heading")).to_contain_text(f"{ROWS:,}")
    stats = [each["stats"] for each in server.api(f"/api/queries/{query_id}")["fragments"]]
    assert [(each["state"], each["buffer_bytes"]) for each in stats] == [("finished", 0)] * 4
    cells = [rows for task in stats[3]["task_stats"] for rows in task["rows_by_consumer"]]
    expect(page.locator(".heat td")).to_have_text([label_of(rows) for rows in cells])
    for cell, rows in zip(page.locator(".heat td").all(), cells, strict=True):
        expect(cell).to_have_attribute("title", re.compile(f": {rows:,} rows$"))


def test_the_stages_of_a_live_query_clear_when_its_reader_catches_up(page, server):
    # One driver takes the files in order. The first fills every buffer, and the others keep it busy
    # without yielding a row, so the reader catches up however slow it is.
    query = "SELECT p FROM many WHERE copy = 1000 OR md5(repeat(g::text, 1000)) = ''"
    one_driver = ["SET flightx.min_split_size = '1TiB'", "SET flightx.drivers = '1'"]
    with paused(server, query, *one_driver) as (query_id, reader):
        page.goto(f"/#/queries/{query_id}")
        badges, full = page.locator(".stage .badge"), page.locator(".stage [data-full]")
        expect(badges).to_have_text(["backpressured"] * 2)
        expect(full).to_have_count(2)
        verdict = page.locator(".verdict h2")
        expect(verdict).to_have_text("The client is the bottleneck")

        rows = 0
        while rows < ROWS - 128:  # The filter may hold back a last, short batch.
            rows += reader.read_chunk().data.num_rows
        expect(badges).to_have_text(["starved", "busy"])
        expect(full).to_have_count(0)
        expect(verdict).to_have_text("Fragment 1 is the bottleneck")
        expect(page.locator(".verdict .aside")).to_contain_text("Over the last 3.0 s")
        expect(page.locator(".heading .badge")).to_have_text("running")


def test_the_kill_button_asks_first_and_the_reader_gets_an_error(page, server):
    with paused(server, JOIN) as (query_id, reader):
        page.goto(f"/#/queries/{query_id}")
        page.get_by_role("button", name="Kill query").click()
        page.get_by_role("button", name="Keep running").click()
        # Another site's form cannot send the header.
        assert server.http(f"/api/queries/{query_id}/kill", "POST")[0] == 403
        assert server.api(f"/api/queries/{query_id}")["state"] == "running"
        page.get_by_role("button", name="Kill query").click()
        page.get_by_role("button", name="Yes, kill it").click()
        expect(page.locator(".heading .badge")).to_have_text("cancelled")
        with pytest.raises(pa.ArrowException, match="(?i)kill|cancel"):
            reader.read_all()
    eventually(server.is_idle, "the query's tasks to end")


def test_sql_names_and_errors_stay_text(page, server):
    def has_no_markup():
        return page.locator("#page").locator("img, script, b").count() == 0

    query = f'SELECT "{MARKUP}", count(*) FROM "<b>bold" GROUP BY 1 -- </pre>{MARKUP}\nFORGED LINE'
    assert len(server.sql(query.replace("FORGED", "-- FORGED"))) == 500
    with pytest.raises(pa.ArrowException):
        server.sql(f"SELECT (name || '{MARKUP}\nFORGED')::int FROM dim")
    assert not re.search("^FORGED", server.log, re.MULTILINE)

    page.goto("/")
    expect(page.locator(".reason").first).to_contain_text(MARKUP)
    assert has_no_markup()
    page.locator("tr", has_text="::int").get_by_role("link").click()
    expect(page.locator(".failure")).to_contain_text(MARKUP)
    assert has_no_markup()

    page.go_back()
    page.get_by_role("searchbox").fill("<B>bold")
    expect(page.locator(".queries tbody tr")).to_have_count(1)
    page.locator(".queries tbody a").click()
    expect(page.locator(".sql pre")).to_have_text(query.replace("FORGED", "-- FORGED"))
    page.locator(".stage", has_text="Scan <b>bold").click()
    expect(page.locator(".operators")).to_contain_text(f"keys = [{MARKUP}]")
    assert has_no_markup()

    page.goto(f"/#/queries/{MARKUP.replace('/', '%2F')}")
    expect(page.locator("h1")).to_have_text(MARKUP)
    expect(page.get_by_text("No such query")).to_be_visible()
    assert has_no_markup()


def test_workers_and_named_exchanges_with_their_partitions(page, server):
    page.goto("/#/workers")
    urls = [worker["url"] for worker in server.sql("SHOW WORKERS")]
    expect(page.locator(".workers td .mono")).to_have_text(urls)
    assert len(urls) == 2 and "NaN" not in page.inner_text("main")

    page.get_by_role("link", name="Exchanges").click()
    expect(page.get_by_text("No named exchanges")).to_be_visible()
    server.sql(f'CREATE EXCHANGE parts PARTITION BY HASH ("{MARKUP}") INTO 3 AS SELECT * FROM dim')
    expect(page.locator(".exchange h2")).to_contain_text(f"HASH [{MARKUP}]")
    expect(page.locator(".exchange td .mono")).to_have_text(["parts/0", "parts/1", "parts/2"])
    with server.connect() as client:
        rows = client.do_get(flight.Ticket(b"parts/1")).read_all().num_rows
    read = page.locator("tr", has_text="parts/1").locator("td")
    expect(read.nth(1)).to_have_text("finished")
    expect(read.nth(4)).to_have_text(str(rows))
    expect(read.last).to_have_text("coordinator")
    page.locator(".exchange").get_by_role("link").click()
    expect(page.locator(".sql pre")).to_contain_text("FROM dim")
    server.sql("DROP EXCHANGE parts")


def test_the_theme_follows_the_system_until_it_is_switched(browser, server):
    def is_dark(page):
        colour = page.evaluate("getComputedStyle(document.documentElement).backgroundColor")
        return max(map(int, re.findall(r"\d+", colour))) < 64

    with visiting(browser, server, color_scheme="dark") as page:
        page.goto("/")
        assert is_dark(page)
        page.get_by_role("button", name="Switch between light and dark").click()
        page.reload()
        assert not is_dark(page)


def test_a_token_guards_the_ui_and_appears_nowhere(browser, cluster):
    tokens = {"FLIGHTX_TOKEN": TOKEN, "FLIGHTX_CLUSTER_TOKEN": TOKEN + "-either"}
    server = cluster.serve(*UI, env=tokens | {"FLIGHTX_LOG": "flightx=trace"})
    bearer = {"authorization": f"Bearer {TOKEN}"}
    with server.connect() as client:
        options = flight.FlightCallOptions(headers=[(b"authorization", f"Bearer {TOKEN}".encode())])
        execute(client, "SELECT 42", options)
    wrong = {"authorization": "Basic " + base64.b64encode(b"me:wrong").decode()}
    for path in ["/api/queries", "/api/workers", "/api/exchanges", "/api/cluster", "/metrics"]:
        assert server.http(path)[0] == server.http(path, headers=wrong)[0] == 401
        status, _, text = server.http(path, headers=bearer)
        assert status == 200 and TOKEN not in text
    assert server.http("/healthz")[0] == 200

    with visiting(browser, server, http_credentials={"username": "me", "password": TOKEN}) as page:
        page.goto("/")
        page.locator("tr", has_text="SELECT 42").get_by_role("link").click()
        expect(stage(page, 0)).to_be_visible()
        assert TOKEN not in page.content() + server.log

        server.process.kill()
        expect(page.get_by_role("alert")).to_contain_text("The server cannot be reached.")
        expect(stage(page, 0)).to_be_visible()


def test_the_api_agrees_with_flight_and_refuses_what_it_does_not_know(server):
    server.sql("SELECT count(*) AS counted FROM facts WHERE g > 7")
    [summary] = [q for q in server.api("/api/queries")["queries"] if "counted" in q["sql"]]
    path = f"/api/queries/{summary['id']}"
    eventually(lambda: server.api(path)["state"] == "finished", "the query to end")
    with server.connect() as client:
        [answer] = client.do_action(("query", summary["id"].encode()))
    assert json.loads(answer.body.to_pybytes()) == server.api(path)
    assert (server.api(path)["rows"], server.api(path)["progress"]) == (1, 1)
    cluster = server.api("/api/cluster")
    assert (cluster["url"], cluster["workers"]) == (server.url, 2)

    status, _, text = server.http("/api/queries/nothing")
    assert status == 404 and "nothing" in json.loads(text)["error"]
    assert server.http("/../Cargo.toml")[0] == 404
    assert "default-src 'self'" in server.http("/")[1]["content-security-policy"]
    # A page that has pointed its own name at this address must not read the queries.
    assert server.http("/api/queries", headers={"host": "elsewhere.invalid"})[0] == 403


def metrics(server):
    status, headers, text = server.http("/metrics")
    assert status == 200 and headers["content-type"].startswith(("text/plain", "application/open"))
    samples = [line for line in text.splitlines() if not line.startswith("#")]
    parsed = [re.fullmatch(r'(flightx_\w+(?:\{\w+=".*"\})?) ([-+\d.e]+)', s) for s in samples]
    assert all(parsed), text
    return {sample[1]: float(sample[2]) for sample in parsed}


def test_metrics_follow_a_query(server):
    eventually(server.is_idle, "earlier queries to end")
    buffered = 'flightx_buffered_bytes{node="coordinator"}'
    finished = 'flightx_queries_total{state="finished"}'
    before = metrics(server)
    assert (before["flightx_workers"], before[buffered]) == (2, 0)
    with paused(server, JOIN) as (query_id, reader):
        eventually(lambda: metrics(server)[buffered] > 0, "a buffer to fill")
        assert metrics(server)["flightx_running_queries"] == 1
        assert sum(chunk.data.num_rows for chunk in reader) == ROWS
    after = metrics(server)
    assert (after[finished] - before[finished], after["flightx_running_queries"]) == (1, 0)
    sent = after["flightx_network_bytes_total"] - before["flightx_network_bytes_total"]
    assert sent == server.api(f"/api/queries/{query_id}")["network_bytes"] > 4000 * ROWS


def test_the_history_is_bounded_and_never_forgets_a_running_query(server):
    with paused(server, JOIN) as (running, _), server.connect() as client:
        for n in range(205):
            execute(client, f"SELECT {n} AS nth")
        listed = server.api("/api/queries")["queries"]
    assert listed[-1]["id"] == running
    assert [q["sql"] for q in listed[:-1]] == [f"SELECT {n} AS nth" for n in range(204, 4, -1)]
