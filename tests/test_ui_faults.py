"""Lost and draining nodes in a real browser: the Workers page, retries and the timeline."""

import re
import signal
import time

import browsing
import pytest
from browsing import UI, ended, expect_on_first_screen, fact, run_and_open, visiting
from playwright.sync_api import expect
from spooled import FILES, GROUPS, GROUPS_ANSWER, Site, Trap, outputs_in, write_table
from support import eventually
from watched import wait_until_busy

browser = browsing.browser


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_table(tmp_path_factory.mktemp("tables"))


def lane(page, node):
    return page.locator(".lane", has=page.get_by_text(node, exact=True))


def test_a_killed_worker_is_shown_as_lost_and_the_query_says_why_it_ran_again(
    browser, cluster, folder
):
    site = Site(cluster, folder, None, *UI, retry="query", workers=1)
    # Its pages never arrive, so the query cannot end before the kill.
    victim, proxy = cluster.worker_behind_proxy(site.coordinator)
    proxy.flowing.clear()
    query = site.query(GROUPS)
    rows = query.start()
    wait_until_busy(victim)
    killed_at = time.time()
    victim.stop()
    assert rows.result() == GROUPS_ANSWER

    with visiting(browser, site.coordinator, timezone_id="UTC") as page:
        page.goto("/#/workers")
        [gone] = site.coordinator.api("/api/workers")["gone"]
        assert killed_at - 1 <= gone["at_ms"] / 1000 <= time.time()
        at = time.strftime("%H:%M:%S", time.gmtime(gone["at_ms"] // 1000))
        expect(page.locator(".gone tbody tr")).to_contain_text(re.compile(f"worker-2lost.*{at}"))
        expect(page.locator(".gone")).to_contain_text(proxy.url)
        expect(page.locator(".notice")).to_contain_text(re.compile(f"worker-2 was lost at .*{at}"))
        expect(page.locator(".workers tbody tr")).to_have_count(1)

        page.get_by_role("link", name="Queries").click()
        page.locator("tr", has_text="attempt 2").get_by_role("link").click()
        retry = page.locator('[data-note="retry"]')
        expect(retry).to_contain_text(re.compile("The query ran again, because .*worker-2"))
        expect_on_first_screen(retry)
        expect(lane(page, "worker-2").locator('[data-kind="lost"]').first).to_be_visible()
        expect(lane(page, "worker-1").locator('[data-kind="retry"]').first).to_be_visible()


def test_the_timeline_shows_which_task_ran_again_where_and_why(browser, cluster, folder, tmp_path):
    site = Site(cluster, folder, tmp_path, *UI, workers=0)
    # The coordinator never hears that this worker's first task has ended.
    control = cluster.proxy(site.coordinator.port)
    control.flowing = Trap(lambda: outputs_in(tmp_path))
    victim = site.add_worker(through=control)
    query = site.query(GROUPS)
    rows = query.start()
    eventually(lambda: outputs_in(tmp_path), "a task's output")
    site.add_worker()
    site.kill(victim)
    control.stop()
    assert rows.result() == GROUPS_ANSWER
    record = ended(site.coordinator, query.id)
    assert record["retries"]

    with visiting(browser, site.coordinator) as page:
        page.goto(f"/#/queries/{query.id}?fragment={record['fragments'][-1]['id']}")
        expect(fact(page, "Task retries")).to_have_text(str(record["task_retries"]))
        retry = page.locator('[data-note="retry"]').first
        expect(retry).to_contain_text(re.compile("ran again, because worker-1 .* was lost"))
        expect_on_first_screen(retry)
        retry.get_by_role("button").click()
        expect(page.locator(".lanes")).to_be_in_viewport(ratio=0.99)
        expect(page.locator(".span")).to_have_count(len(record["timeline"]))
        for each in record["retries"]:
            task = f"Task {each['task']} of fragment {each['fragment']}"
            expect(page.locator(".timeline .notes")).to_contain_text(f"{task} ran again, because")
            lost = lane(page, "worker-1").locator(f'[data-kind="lost"][title^="{task} "]')
            again = lane(page, "worker-2").locator(f'[data-kind="retry"][title^="{task},"]')
            assert lost.bounding_box()["x"] <= again.bounding_box()["x"]

        tasks = len(record["fragments"][-1]["stats"]["task_stats"])
        expect(page.locator(".tasks tbody tr")).to_have_count(12)
        page.get_by_role("button", name=f"Show all {tasks} tasks").click()
        expect(page.locator(".tasks tbody tr")).to_have_count(tasks)


def test_the_timeline_marks_a_straggler(browser, cluster, folder):
    server = Site(cluster, folder, None, *UI, retry="query", workers=3).coordinator
    # The rows of one file take nearly all the work.
    effort = f"CASE WHEN id % {FILES} = 0 THEN 40000 ELSE 1 END"
    with visiting(browser, server) as page:
        record = run_and_open(page, server, f"SELECT max(md5(repeat(s, {effort}))) FROM t")
        slowest = max(record["fragments"][1]["stats"]["task_stats"], key=lambda it: it["busy_ms"])
        task, node = f"Task {slowest['task']} of fragment 1", slowest["node"]
        bar = lane(page, node).locator('[data-kind="straggler"]')
        expect(bar).to_have_attribute("title", re.compile(f"^{task} "))
        expect(page.locator('.span[data-kind="straggler"]')).to_have_count(1)
        expect(page.locator(".timeline .notes")).to_contain_text(re.compile(f"{task} .* on {node}"))
        bar.click()
        expect(page.locator(".detail h2")).to_contain_text("Fragment 1")


def test_draining_workers_and_a_draining_server_are_shown(browser, cluster, folder):
    patience = ["--drain-timeout", "10m"]
    site = Site(cluster, folder, None, *UI, *patience, retry="query", workers=0)
    busy = site.add_worker(*patience)
    reading = site.half_read()
    idle = site.add_worker()
    with visiting(browser, site.coordinator) as page:
        page.goto("/#/workers")
        expect(page.locator(".workers .badge")).to_have_text(["active", "active"])
        for worker in [busy, idle]:
            worker.process.send_signal(signal.SIGTERM)
        expect(page.locator(".workers .badge")).to_have_text(["draining"])
        expect(page.locator(".gone .badge")).to_have_text(["drained"])
        expect(page.locator("#draining")).to_be_empty()

        site.coordinator.process.send_signal(signal.SIGTERM)
        expect(page.get_by_role("status")).to_contain_text("The server is draining.")
        reading.reader.read_all()
        expect(page.get_by_role("alert")).to_contain_text("It was draining.")
