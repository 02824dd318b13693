"""Named exchanges in a real browser: where partitions live, who does not read, and their query."""

import re

import browsing
import pytest
from browsing import (
    UI,
    expect_on_first_screen,
    fact,
    is_wider_than_its_window,
    visiting,
)
from flights import connect, create, drop_all, open_ticket, show, total
from playwright.sync_api import expect
from support import Cluster, eventually
from watched import ROWS

HOMES = pytest.mark.parametrize("homes", ["coordinator", "workers"])

browser = browsing.browser


@pytest.fixture(scope="module")
def server(data):
    with Cluster() as cluster:
        yield cluster.serve("--data", data, "--set", "min_split_size=0", *UI)


@pytest.fixture
def page(browser, server):
    with visiting(browser, server) as page:
        yield page
    drop_all(server)


def fill(server, name, key, partitions, homes):
    """Creates an exchange that holds all of `t`, and returns its partitions."""
    clause = f"PARTITION BY HASH ({key}) INTO {partitions}"
    serve_from = f"SET flightx.serve_from = '{homes}'"
    server.sql(serve_from, f'CREATE EXCHANGE "{name}" {clause} AS SELECT n, k FROM t')
    eventually(lambda: total(server, name, "rows_in") == ROWS, "the exchange to fill")
    return show(server, name)


def test_one_unread_partition_of_a_thousand_is_seen_first_with_its_home(page, server):
    fill(server, "calm", "k", 32, "coordinator")
    partitions = fill(server, "parts", "n", 1000, "workers")
    unread = partitions[617]
    with server.connect() as client:
        for number in set(range(1000)) - {617}:
            open_ticket(client, f"parts/{number}").read_all()

    page.goto("/#/exchanges")
    parts = page.locator(".exchange").first
    expect(parts.locator(".notice")).to_have_text(
        "1 of 1,000 partitions is not being read. "
        f"parts/617 on {unread['node']} has {unread['rows_in']} unread rows: no reader has come."
    )
    rows = parts.locator("tbody tr")
    expect(rows.first.locator("td").first).to_have_text("parts/617")
    expect_on_first_screen(rows.first)
    expect(parts.locator(".homes > span")).to_have_text(["worker-1 has 500", "worker-2 has 500"])

    parts.get_by_role("searchbox").fill("998")
    expect(rows).to_have_count(1)
    expect(rows).to_contain_text(
        re.compile(rf"parts/998.*127\.0\.0\.1:\d+{partitions[998]['node']}")
    )
    parts.get_by_role("searchbox").fill("worker-2")
    parts.get_by_role("button", name="Show all 500 partitions").click()
    expect(rows).to_have_count(500)


def test_a_reader_that_stalls_is_named_and_its_leaving_is_the_reason_beside_failed(page, server):
    create(server, "e", "PARTITION BY HASH (k) INTO 1")
    page.goto("/#/exchanges")
    state = page.locator("tr", has_text="e/0").locator("td").nth(1)
    with connect(server.url) as client:
        reader = open_ticket(client, "e/0")
        reader.read_chunk()
        stalled = r"e/0 on coordinator .* its reader has taken nothing for .* \(127\.0\.0\.1:\d+\)"
        expect(page.locator(".notice")).to_contain_text(re.compile(stalled))
        reader.cancel()
    expect(state.locator(".badge")).to_have_text("failed")
    expect(state.locator(".reason")).to_contain_text("reader left")
    expect_on_first_screen(state)


@HOMES
def test_the_query_of_a_hash_exchange_shows_its_distribution_and_partitions(page, server, homes):
    partitions = fill(server, "e", "k", 5, homes)
    page.goto("/#/exchanges")
    page.locator(".exchange").get_by_role("link").click()
    expect(fact(page, "Rows to the exchange")).to_have_text(f"{ROWS:,}")
    expect(page.locator(".heading .badge")).to_have_text(re.compile("running|finished"))
    expect(page.locator(".detail h2")).to_contain_text("HASH [k]")
    expect(page.locator(".sink").first).to_have_text("Exchange e · 24K rows")
    expect(page.locator(".flow span").first).to_have_text("HASH")
    expect_on_first_screen(page.locator(".heat"))
    for partition in partitions:
        title = f"to partition {partition['partition']}: {partition['rows_in']:,} rows"
        home = page.locator(".heat tr", has_text=partition["node"])
        expect(home.locator(f'td[title$="{title}"]')).to_have_count(1)
    fact(page, "Exchange").get_by_role("link").click()
    expect(page.locator(".exchange .name")).to_have_text("e")


def test_thousands_of_partitions_each_have_a_cell_and_a_long_name_fits(page, server):
    name = "a_long_name_" * 8
    partitions = fill(server, name, "k", 4096, "coordinator")
    page.goto("/#/exchanges")
    expect(page.locator(".exchange tbody tr")).to_have_count(16)
    assert not is_wider_than_its_window(page)
    page.locator(".exchange").get_by_role("link").click()
    expect(fact(page, "Rows to the exchange")).to_have_text(f"{ROWS:,}")
    titles = page.locator(".heat span").evaluate_all("cells => cells.map(cell => cell.title)")
    assert [title.split(": ")[1] for title in titles] == [
        f"{partition['rows_in']:,} rows" for partition in partitions
    ]
    expect_on_first_screen(page.locator(".heat"))
    assert not is_wider_than_its_window(page)
