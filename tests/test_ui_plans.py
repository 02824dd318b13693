"""The graph and the list of a query's stages in a real browser, on small and large plans."""

import itertools
import re

import browsing
import pytest
from browsing import (
    UI,
    ended,
    expect_on_first_screen,
    is_wider_than_its_window,
    run_and_open,
    stage,
    visiting,
)
from playwright.sync_api import expect
from support import Cluster, eventually
from watched import Query

PARTITIONED = "SET flightx.join_distribution = 'partitioned'"
LARGE_PLANS = {
    "wide": " UNION ALL ".join(f"(SELECT n FROM t WHERE k = {k} LIMIT 1)" for k in range(49)),
    "deep": "SELECT count(*) FROM small t0 "
    + " ".join(f"JOIN small t{i} ON t{i}.n = t{i - 1}.n + 1" for i in range(1, 25)),
    "subqueries": "SELECT "
    + ", ".join(f"(SELECT sum(n + {i}) FROM small) AS a{i}" for i in range(25)),
}
# Each card's box, the height of its letters on the screen, and whether any of its text is cut off.
CARDS = """() => [...document.querySelectorAll('.stage')].map(card => {
    const box = card.getBoundingClientRect();
    const label = card.querySelector('.does');
    return {
        ...box.toJSON(),
        letters: parseFloat(getComputedStyle(label).fontSize) * box.width / card.offsetWidth,
        is_cut: !label.offsetWidth || [card, label].some(it => it.scrollWidth > it.clientWidth),
    };
})"""

browser = browsing.browser


@pytest.fixture(scope="module")
def server(data):
    with Cluster() as cluster:
        small = f"small={data}/t/0.parquet"
        settings = ["--set", "min_split_size=0", "--set", "drivers=1"]
        yield cluster.serve("--data", data, "--table", small, *settings, *UI)


@pytest.fixture
def page(browser, server):
    with visiting(browser, server) as page:
        yield page


@pytest.fixture(scope="module")
def large(server):
    """The record of each of the large plans."""

    def record(sql):
        query = Query(server, sql, PARTITIONED)
        query.start().result()
        return ended(server, query.id)

    return {shape: record(sql) for shape, sql in LARGE_PLANS.items()}


def overlap(a, b):
    across = min(a["right"], b["right"]) - max(a["left"], b["left"])
    down = min(a["bottom"], b["bottom"]) - max(a["top"], b["top"])
    return across > 0 and down > 0


@pytest.mark.parametrize("shape", LARGE_PLANS)
def test_fifty_stages_are_all_readable_on_the_first_screen(page, large, shape):
    fragments = large[shape]["fragments"]
    assert len(fragments) >= 50
    page.goto(f"/#/queries/{large[shape]['id']}")
    expect(page.locator(".stage")).to_have_count(len(fragments))
    expect(page.locator("[data-edge]")).to_have_count(len(fragments))
    expect_on_first_screen(page.locator(".viewport"))
    frame = page.locator(".viewport").evaluate("it => it.getBoundingClientRect().toJSON()")
    cards = page.evaluate(CARDS)
    for card in cards:
        assert frame["left"] <= card["left"] and card["right"] <= frame["right"]
        assert frame["top"] <= card["top"] and card["bottom"] <= frame["bottom"]
        assert card["letters"] >= 9 and not card["is_cut"]
    assert not any(overlap(a, b) for a, b in itertools.combinations(cards, 2))


def test_a_piece_of_a_plan_names_the_consumer_that_it_was_cut_from(page, large):
    record = large["deep"]
    page.goto(f"/#/queries/{record['id']}")
    label = page.locator("button.sink").first
    consumer = int(label.inner_text().removeprefix("To fragment "))
    above = label.bounding_box()
    for source in record["fragments"][consumer]["sources"]:
        card = stage(page, source).bounding_box()
        assert above["x"] < card["x"] + card["width"] / 2 < above["x"] + above["width"]
        assert 0 < card["y"] - above["y"] < 2 * card["height"]
    label.click()
    expect(stage(page, consumer)).to_have_attribute("aria-pressed", "true")


def test_the_graph_zooms_pans_and_fits_by_mouse_and_by_keyboard(page, large):
    page.goto(f"/#/queries/{large['deep']['id']}?fragment=0")
    card, frame = stage(page, 20), page.locator(".viewport")
    fitted = card.bounding_box()
    for _ in range(2):
        page.get_by_role("button", name="Zoom in").click()
    zoomed = card.bounding_box()
    assert zoomed["width"] > 1.5 * fitted["width"]

    page.mouse.move(700, 550)
    page.mouse.down()
    page.mouse.move(500, 450, steps=3)
    page.mouse.up()
    dragged = card.bounding_box()
    moved = (dragged["x"] - zoomed["x"], dragged["y"] - zoomed["y"])
    assert moved == pytest.approx((-200, -100), abs=1)
    expect(stage(page, 0)).to_have_attribute("aria-pressed", "true")
    page.get_by_role("button", name="Fit").click()
    assert card.bounding_box() == fitted

    frame.hover()
    page.keyboard.down("Control")
    page.mouse.wheel(0, -100)
    page.keyboard.up("Control")
    eventually(lambda: card.bounding_box()["width"] > fitted["width"], "the wheel to zoom")
    frame.press("0")

    frame.press("+")
    frame.press("+")
    expect(stage(page, 49)).not_to_be_in_viewport()
    stage(page, 48).focus()
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(stage(page, 49)).to_be_in_viewport(ratio=0.99)
    expect(page.locator(".detail h2")).to_contain_text("Fragment 49")
    page.keyboard.press("0")
    assert card.bounding_box()["width"] == fitted["width"]


def test_the_list_has_every_stage_and_sorts_by_work(page, large):
    record = large["wide"]
    page.goto(f"/#/queries/{record['id']}")
    page.get_by_role("button", name="List").click()
    names = page.locator(".graph tbody button")
    expect(names).to_have_text([f"Fragment {each['id']}" for each in record["fragments"]])

    def work(fragment):
        tasks = fragment["stats"]["task_stats"]
        return max(task["busy_ms"] - task["waiting_for_core_ms"] for task in tasks)

    page.get_by_role("button", name="Most work").click()
    busiest = f"Fragment {max(record['fragments'], key=work)['id']}"
    expect(names.first).to_have_text(busiest)
    last = names.last.inner_text()
    names.last.press("Enter")
    expect(page.locator(".detail h2 span").first).to_have_text(last)


def test_a_narrow_window_has_the_whole_plan_and_does_not_scroll_sideways(page, large):
    page.goto(f"/#/queries/{large['subqueries']['id']}")
    expect(stage(page, 0)).to_be_visible()
    page.set_viewport_size({"width": 420, "height": 800})
    eventually(
        lambda: all(0 < it["left"] < it["right"] < 420 for it in page.evaluate(CARDS)), "a fit"
    )
    assert not is_wider_than_its_window(page)


def test_edges_show_the_network_bytes_that_explain_analyze_prints(page, server):
    join = "SELECT max(a.s), max(b.s) FROM t a JOIN small b USING (n)"
    for distribution in ["broadcast", "partitioned"]:
        setting = f"SET flightx.join_distribution = '{distribution}'"
        sql = f"EXPLAIN ANALYZE {join} -- {distribution}"
        [printed] = server.sql(setting, sql)
        outputs = re.findall(
            r"Output: .* pages?, (.*) in memory, (.*) on the network", printed["plan"]
        )
        [summary] = server.api(f"/api/queries?q=--+{distribution}")["queries"]
        page.goto(f"/#/queries/{summary['id']}")
        assert len(outputs) >= 3 and all(memory != network for memory, network in outputs)
        for fragment, (_, network) in enumerate(outputs):
            expect(page.locator(f'[data-flow="{fragment}"] strong')).to_have_text(network)
        kind = "BROADCAST" if distribution == "broadcast" else "HASH"
        expect(page.locator('[data-flow="2"] span')).to_have_text(kind)


def test_the_verdict_points_at_the_stage_that_worked_and_not_at_one_that_waited(page, server):
    # The scan of `t` waits for the keys of `small`, each of which is hard to come by.
    slow = "md5(repeat(s, 3000)) < '1'"
    sql = f"SELECT count(*) FROM t JOIN (SELECT n FROM small WHERE {slow}) b USING (n)"
    run_and_open(page, server, sql, PARTITIONED)
    blamed = page.locator(".stage[data-blamed]")
    expect(blamed).to_contain_text("Scan small")
    number = blamed.get_attribute("data-fragment")
    expect(page.locator(".verdict")).to_contain_text(re.compile(f"[Ff]ragment {number}"))
    expect(page.locator(".detail h2")).to_contain_text("bottleneck")

    page.locator(".stage", has_text="Scan t").click()
    expect(page.locator(".time .within", has_text="runtime filters")).to_be_visible()
    page.get_by_role("button", name=f"Show fragment {number}").click()
    expect(blamed).to_have_attribute("aria-pressed", "true")
