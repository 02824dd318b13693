"""What a query's page says of spills, estimates and hot keys, and the queries' list and search."""

import re

import browsing
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from browsing import MARKUP, UI, expect_on_first_screen, fact, run_and_open, visiting
from playwright.sync_api import expect
from support import Cluster, eventually, execute
from watched import ENDLESS, GROUPS, GROUPS_ANSWER, ROWS, SMALL_BUFFERS, WIDE, Query

SECRET = "a-secret-nobody-may-see"

browser = browsing.browser


@pytest.fixture(scope="module")
def server(data, tmp_path_factory):
    """Four rows of `skewed` in five have the same key, which is markup."""
    skewed = tmp_path_factory.mktemp("skewed") / "skewed.parquet"
    keys = [MARKUP if n % 5 else str(n) for n in range(ROWS)]
    pq.write_table(pa.table({"key": keys, "n": range(ROWS)}), skewed, row_group_size=ROWS // 4)
    tables = ["--data", data, "--table", f"skewed={skewed}"]
    with Cluster() as cluster:
        yield cluster.serve(*tables, "--set", "min_split_size=0", "--set", "drivers=1", *UI)


@pytest.fixture
def page(browser, server):
    with visiting(browser, server) as page:
        yield page


def misjudged_join(every):
    """The planner cannot know that nearly all rows of both sides have the same key."""
    some = f"(SELECT key FROM skewed WHERE n % {every} = 1) b"
    return f"SELECT count(*) FROM skewed a JOIN {some} USING (key)"


def note(page, label):
    return page.locator(f'.outcome [data-note="{label}"]').first


def test_a_hot_key_is_named_and_leads_to_its_heat_map(page, server):
    ranks = "SELECT row_number() OVER (PARTITION BY key ORDER BY n) AS place FROM skewed"
    record = run_and_open(page, server, f"SELECT max(place) FROM ({ranks})")
    expect(note(page, "hot key")).to_contain_text(MARKUP)
    expect_on_first_screen(note(page, "hot key"))
    note(page, "hot key").get_by_role("button").click()
    tasks = record["fragments"][-1]["stats"]["task_stats"]
    rows = [sum(task["rows_by_consumer"][consumer] for task in tasks) for consumer in range(2)]
    fullest = page.locator(".matrix .caption")
    expect(fullest).to_contain_text(f"The fullest is consumer {rows.index(max(rows))}: ")
    expect(fullest).to_be_in_viewport()


def test_an_estimate_that_was_far_off_is_named_and_marked_at_its_operator(page, server):
    run_and_open(page, server, misjudged_join(1000))
    rows = f"{ROWS // 1000 * ROWS * 4 // 5:,}"
    expect(note(page, "estimate")).to_contain_text(re.compile(f"HashJoin .* {rows} rows.*too low"))
    expect_on_first_screen(note(page, "estimate"))
    note(page, "estimate").get_by_role("button").click()
    operator = page.locator(".operators tr:focus")
    expect(operator).to_be_in_viewport()
    expect(operator).to_contain_text(re.compile(f"HashJoin.*{rows}"))
    expect(operator.locator(".number .warning")).to_have_attribute("title", re.compile("too low"))


def test_many_findings_are_folded_to_the_largest_of_each_kind(page, server):
    joins = [misjudged_join(every) for every in [1000, 1500, 2000, 2500]]
    record = run_and_open(page, server, " UNION ALL ".join(joins))
    texts = [f"estimate{each['text']} Show" for each in record["verdict"]["findings"]]
    notes = page.locator(".outcome li")
    expect(notes).to_have_text(texts[:1])
    page.get_by_role("button", name="3 more").click()
    expect(notes).to_have_text(texts)


def test_a_spill_is_named_with_its_size(browser, cluster, data):
    server = cluster.serve("--data", data, "--workers", 1, "--memory-limit", "64MiB", *UI)
    sql = "EXPLAIN ANALYZE SELECT n, repeat(s, 500) AS pad FROM t ORDER BY pad DESC"
    with visiting(browser, server) as page:
        record = run_and_open(page, server, sql, *SMALL_BUFFERS)
        expect_on_first_screen(note(page, "spill"))
        size = re.search(r"Sort in .* spilled ([\d.]+) MiB", note(page, "spill").inner_text())[1]
        spilled = sum(each["stats"]["spilled_bytes"] for each in record["fragments"])
        assert float(size) == pytest.approx(spilled / (1 << 20), rel=0.01)
        note(page, "spill").get_by_role("button").click()
        expect(page.locator(".operators tr:focus")).to_contain_text(f"spilled {size} MiB")
        expect(fact(page, "Spilled", ".detail")).to_have_text(f"{size} MiB")


def test_a_queued_query_says_why_and_links_to_what_it_waits_for(browser, cluster, data):
    server = cluster.serve("--data", data, "--workers", 1, "--max-queries", 1, *UI)
    blocker = Query(server, ENDLESS, "SET flightx.drivers = '1'")
    blocker.start()
    blocker.wait_until("running")
    queued = Query(server, GROUPS)
    rows = queued.start()
    why = re.compile(f"number 1 of 1 in the queue.*--max-queries.*{blocker.id}")
    with visiting(browser, server) as page:
        page.goto("/")
        expect(page.locator("tr", has_text=queued.id)).to_contain_text(why)
        page.get_by_role("link", name=queued.id).click()
        expect(page.locator(".waiting")).to_contain_text(why)
        expect_on_first_screen(page.locator(".waiting"))
        page.locator(".waiting").get_by_role("link", name=blocker.id).click()
        page.get_by_role("button", name="Kill query").click()
        page.get_by_role("button", name="Yes, kill it").click()
        assert rows.result() == GROUPS_ANSWER
        page.go_back()
        expect(page.locator(".heading .badge")).to_have_text("finished")
        expect(page.locator(".waiting")).to_have_count(0)


def test_rows_to_the_client_leave_out_what_is_buffered(page, server):
    query = Query(server, WIDE, *SMALL_BUFFERS, "SET flightx.output_buffer_size = '4MiB'")
    reader = query.open()
    read = reader.read_chunk().data.num_rows
    page.goto(f"/#/queries/{query.id}?fragment=0")
    expect(page.locator(".detail h2 .badge")).to_have_text("backpressured")

    def number(name, within):
        return int(fact(page, name, within).inner_text().replace(",", ""))

    # A row has 2,000 bytes, so the buffer holds 2,000 and the sockets far fewer.
    eventually(lambda: number("Rows out", ".detail") > 2000, "the buffer to fill")
    assert read <= number("Rows to the client", ".heading") < 1000
    reader.read_all()
    expect(fact(page, "Rows to the client")).to_have_text(f"{ROWS:,}")


def test_a_query_that_outlived_two_hundred_others_is_the_newest_that_ended(page, server):
    query = Query(server, WIDE, *SMALL_BUFFERS)
    reader = query.open()
    reader.read_chunk()
    with server.connect() as client:
        for n in range(201):
            execute(client, f"SELECT {n}")
    server.sql(f"KILL QUERY '{query.id}'")
    page.goto("/")
    newest = page.locator(".queries", has_text="Recent").locator("tbody tr").first
    expect(newest).to_contain_text(re.compile(f"{query.id}.*cancelled"))
    newest.get_by_role("link").click()
    expect(page.locator(".error")).to_contain_text("cancelled")
    expect(page.locator(".stage .badge")).to_have_text(["stopped", "stopped"])
    expect(page.locator(".verdict h2")).to_contain_text("bottleneck")


def test_the_filter_finds_a_word_late_in_a_long_statement(page, server):
    columns = ", ".join(f"{n} AS column_{n}" for n in range(200))
    server.sql(f"SELECT {columns}, 'a+b&c' AS Needle", "SELECT 'hay'")
    page.goto("/")
    page.get_by_role("searchbox").press_sequentially("a+b&c' as needle")
    found = page.locator(".queries tbody tr")
    expect(found.locator("mark")).to_have_text(["a+b&c' AS Needle"])
    expect_on_first_screen(found.locator("mark"))
    found.get_by_role("link").click()
    page.go_back()
    expect(page.get_by_role("searchbox")).to_have_value("a+b&c' as needle")
    expect(found).to_have_count(1)
    page.get_by_role("searchbox").fill("no such word")
    expect(found).to_have_count(0)
    page.get_by_role("searchbox").fill("")
    expect(found.first).to_contain_text("SELECT 'hay'")


def test_the_secret_of_a_statement_that_failed_appears_nowhere(page, server):
    with pytest.raises(pa.ArrowException):
        server.sql(f"CREATE SECRET (TYPE s3, KEY_ID 'id', SECRET '{SECRET}')")
    page.goto("/")
    row = page.locator("tr", has_text="CREATE SECRET")
    expect(row.locator(".reason")).to_be_visible()
    assert SECRET not in page.content()
    row.get_by_role("link").click()
    expect(page.locator(".error")).to_be_visible()
    assert SECRET not in page.content()
    page.goto(f"/#/?q={SECRET}")
    expect(page.get_by_text("No query matches the filter.")).to_have_count(2)
