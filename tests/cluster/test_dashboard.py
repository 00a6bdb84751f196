"""The dashboard of real clusters, in headless Chromium."""

import itertools
import os
import re
import shutil
import signal
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.cluster.harness import DEADLINE_S, HASH_RUNNER, HTTP, Server, in_background, prompt, wait_for
from tests.doubles.cards import card_environment
from tests.doubles.nvml import nvml_environment
from tests.hosts.network import TOKEN, Joined, Machine, join_port

OFFLINE = "--disable-gpu --disable-quic --disable-background-networking --disable-component-update --disable-sync"
MARKUP = "<hr id=x>"  # No character comes twice, so the echo model repeats it.
API_KEY, ADMIN_KEY = "chat", "clé-钥"
CONTEXT = 400
LONG_MODEL = "an-organisation/A-Model-With-A-Long-Name-135M-Instruct"
LONG_HOST = "decode-17.rack-4.a-long-name.example.org"
IN_PAGE = Path(__file__).with_name("dashboard_checks.js")


@pytest.fixture(scope="module")
def browser():
    if not shutil.which("chromium"):
        pytest.skip("needs: apt-get install chromium fonts-dejavu-core")
    expect.set_options(timeout=1000 * DEADLINE_S)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE.split())


@pytest.fixture
def page(browser):
    with browser.new_context(has_touch=True) as context:
        context.add_init_script(path=IN_PAGE)
        context.set_default_timeout(1000 * DEADLINE_S)
        page, errors = context.new_page(), []
        page.on("pageerror", lambda error: errors.append(error))
        yield page
        assert not errors


@pytest.fixture(scope="module")
def locked():
    settings = {"runner": "tests.cluster.gated_echo:GatedEchoRunner", "served_model_name": MARKUP, "max_restarts": 100}
    settings["max_model_len"] = CONTEXT
    with Server(api_key=API_KEY, env={"PADDOCK_ADMIN_KEY": ADMIN_KEY}, spares=False, **settings) as server:
        yield server


@pytest.fixture(scope="module")
def two_hosts():
    """Prefill on one of the launcher's two cards, and decode on another host's only one. The cards are doubles."""
    settings = {"device": "gpu", "runner": "tests.pools.card_runner:CardRunner", "use_cudagraph": False}
    settings |= {"prefill": 1, "decode": 1, "device_ids": 1, "listen": "127.0.0.1:0", "nnodes": 2, "spares": False}
    settings |= {"served_model_name": LONG_MODEL, "num_gpu_blocks_override": 160, "num_cpu_blocks": 64}
    own, other = (TOKEN | card_environment("gpu", count) | nvml_environment(count) for count in (2, 1))
    here = Machine("127.0.0.1", "::1", [])
    with (
        Server(wait=False, env=own, **settings) as server,
        Joined(here, server, f"127.0.0.1:{join_port(server)}", env=other, name=LONG_HOST) as agent,
    ):
        server.wait_started()
        for _ in range(2):
            server.ask(prompt(1066), model=LONG_MODEL)
        server.agent = agent
        yield server


def enter(page, label, text):
    page.get_by_label(label, exact=True).fill(text)
    page.keyboard.press("Enter")


def unlock(page, server, key):
    page.goto(server.url)
    enter(page, "API key", key)
    expect(page.locator(".verdict h2")).to_have_text("Healthy")


def figure(page, label):
    return page.locator(f"#summary dt:text-is('{label}') + dd")


def fact(page, label):
    return page.locator(f"#facts dt:text-is('{label}') + dd")


def row(page, table, name):
    return page.locator(f"{table} tr", has_text=name).locator("td")


def select(place):
    place.evaluate("element => getSelection().selectAllChildren(element)")
    return selection(place.page)


def selection(page):
    return page.evaluate("[String(getSelection()), getSelection().getRangeAt(0).getBoundingClientRect().top]")


def hidden_below(box):
    return box.evaluate("box => box.scrollHeight - box.clientHeight - box.scrollTop")


def open_prompt_box(page, server):
    unlock(page, server, API_KEY)
    page.get_by_label("as a chat message").uncheck()
    return page.locator("#prompt button"), page.locator("#answer"), page.locator("#answer-note")


def test_a_worker_goes_down_and_comes_back(page):
    complaints, urls = [], []
    page.on("console", lambda message: complaints.append(message.text))
    page.on("request", lambda request: urls.append(request.url))
    with Server(runner=HASH_RUNNER, prefill=1, decode=1, device_ids="0,1", spares=False) as server:
        page.goto(server.url)
        worker, verdict = page.locator("[data-process='decode-0.0']"), page.locator(".verdict")
        expect(page.locator("#cluster .role h3")).to_have_text(["Prefill", "Decode"])
        expect(worker.locator(".state")).to_have_text("ready")
        expect(verdict).to_contain_text("2 of 2 workers ready")
        expect(page.locator(".mark:not(.info)")).to_have_count(0)

        with server.gate(110) as held:
            answer = in_background(server.ask, prompt(100))
            held()
            expect(figure(page, "Running")).to_have_text("1")
            server.set("gate", {"place": "load", "position": 0, "rank": 0, "manner": "patient"})
            (server.control / "held").unlink()  # The gate now holds its successor, so that the page sees it down.
            server.kill("decode-0.0")
            expect(worker.locator(".state")).to_have_text("restarting")
            expect(verdict).to_contain_text("Degraded")
            expect(verdict).to_contain_text("decode-0 is restarting")
        assert len(answer.result(DEADLINE_S).token_ids) == 24

        expect(worker.locator(".state")).to_have_text("ready")
        expect(worker).to_contain_text("killed by SIGKILL")
        expect(verdict).to_contain_text("Healthy")
        expect(page.locator("#events li", has_text="SIGKILL")).to_contain_text("decode-0.0")
        for label, value in {"Finished": "1", "Failed": "0", "Restarts": "1", "Resumed": "1"}.items():
            expect(figure(page, label)).to_have_text(value)
        expect(page.locator("#tiers td:nth-child(4)")).to_have_text(["0", "0"])  # A resumption is no hit.
        expect(page.locator(".plot:has(.mark:not(.info))")).to_have_count(4)
        assert "L" in page.locator(".line").first.get_attribute("d")

        page.set_viewport_size({"width": 360, "height": 740})
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        worker.click()
        expect(page.locator("#facts")).to_contain_text(f"Process id{server.child('decode-0.0')['pid']}")
        expect(page.locator("#log")).to_contain_text("SIGKILL")
        assert not complaints and all(url.startswith(server.url) for url in urls)


def test_each_key_is_asked_for_when_it_is_needed(page, locked):
    page.goto(locked.url)
    enter(page, "API key", "wrong")
    expect(page.locator("#api-key")).to_contain_text("That key was not accepted")
    expect(page.locator("main")).to_be_hidden()
    enter(page, "API key", API_KEY)
    page.get_by_text("Launcher log").click()
    expect(page.locator("#admin-key")).to_contain_text("PADDOCK_ADMIN_KEY")
    expect(page.locator("#admin-key")).not_to_contain_text("not accepted")
    enter(page, "Admin key", "wrong\x01")
    expect(page.locator("#admin-key")).to_contain_text("That key was not accepted")
    enter(page, "Admin key", ADMIN_KEY)
    expect(page.locator("#log")).to_contain_text(f"ready: {locked.url}")
    page.reload()
    expect(page.locator(".verdict h2")).to_have_text("Healthy")


def test_markup_stays_text(page, locked):
    unlock(page, locked, ADMIN_KEY)
    expect(page.locator("#model")).to_have_text(MARKUP)
    page.get_by_label("as a chat message").uncheck()
    enter(page, "Prompt", MARKUP)
    expect(page.locator("#answer-note")).to_contain_text("256 tokens")
    expect(page.locator("#answer")).to_contain_text(MARKUP)

    page.locator("[data-process='mixed-0.0']").click()
    pid = int(page.locator("dt:text-is('Process id') + dd").inner_text())
    locked.set("load_error", MARKUP)
    os.kill(pid, signal.SIGKILL)
    wait_for(lambda: MARKUP in locked.log.partition("SIGKILL")[2], "the worker to fail")
    locked.set("load_error", None)
    for place in ("#events", "#cluster", "#facts", "#log"):
        expect(page.locator(place)).to_contain_text(f"MemoryError: {MARKUP}")
    expect(page.locator("hr")).to_have_count(0)


def test_a_lost_launcher_shows_until_it_is_back(page, locked):
    unlock(page, locked, API_KEY)
    notice = page.get_by_text("Lost the launcher")
    expect(notice).to_be_hidden()
    locked.process.send_signal(signal.SIGSTOP)
    try:
        expect(notice).to_be_visible()
        expect(page).to_have_title("Lost the launcher · Paddock")
    finally:
        locked.process.send_signal(signal.SIGCONT)
    expect(notice).to_be_hidden()
    expect(page).to_have_title("Healthy · Paddock")


def test_a_hung_controller_and_a_killed_front_end_show(page, locked):
    unlock(page, locked, ADMIN_KEY)
    controller, front_end = (page.locator(f"[data-process='{name}']") for name in ("controller", "frontend-0"))
    status = HTTP.get(f"{locked.url}/v1/cluster", headers={"Authorization": f"Bearer {API_KEY}"}).json()
    os.kill(status["controller"]["pid"], signal.SIGSTOP)
    try:
        expect(controller.locator(".state")).to_have_text("silent")
        expect(page.locator(".verdict")).to_contain_text(re.compile("Degraded.*controller is silent"))
        expect(page.locator("#link")).to_have_text("live")
    finally:
        os.kill(status["controller"]["pid"], signal.SIGCONT)
    os.kill(status["front_ends"][0]["pid"], signal.SIGKILL)
    expect(front_end).to_contain_text("killed by SIGKILL")
    expect(page.locator(".verdict")).to_contain_text("Healthy")
    front_end.click()
    expect(fact(page, "Restarts")).to_have_text("1")
    expect(page.locator("#log")).to_contain_text("frontend-0 was killed by SIGKILL")


def test_the_box_follows_a_long_answer_and_says_why_it_ended(page, locked):
    _, answer, note = open_prompt_box(page, locked)
    enter(page, "Prompt", "q\nq")
    expect(note).to_contain_text("Cut short: this box asks for no more.256 tokens")
    wait_for(lambda: hidden_below(answer) == 0, "the answer's end to be in view")
    assert answer.evaluate("box => box.scrollTop") > 0

    with locked.gate(100) as held:
        enter(page, "Prompt", "q\nq")
        held()
        expect(answer).to_contain_text("q\n" * 40)
        assert hidden_below(answer) == 0
        answer.evaluate("box => { box.scrollTop = 0 }")
        answer.evaluate("({ firstChild: text }) => getSelection().setBaseAndExtent(text, 0, text, 3)")
        before = selection(page)[0]
    expect(note).to_contain_text("256 tokens")
    assert (answer.evaluate("box => box.scrollTop"), selection(page)[0]) == (0, before)


@pytest.mark.parametrize("as_chat", [False, True])
def test_a_long_prompt_gets_the_room_that_it_leaves(page, locked, as_chat):
    _, _, note = open_prompt_box(page, locked)
    page.get_by_label("as a chat message").set_checked(as_chat)
    text = "qz" * 140
    route, body = ("chat/", {"messages": [{"role": "user", "content": text}]}) if as_chat else ("", {"prompt": text})
    headers = {"Authorization": f"Bearer {API_KEY}"}
    reply = HTTP.post(f"{locked.url}/v1/{route}completions", json=body | {"max_tokens": 1}, headers=headers).json()
    room = CONTEXT - reply["usage"]["prompt_tokens"]
    enter(page, "Prompt", text)
    expect(note).to_contain_text(f"Cut short: the model's context is full.{room} tokens")
    enter(page, "Prompt", text * 2)
    expect(note).to_contain_text("leaves none for an answer")


@pytest.mark.parametrize(("clicks", "left_in_box"), [(1, ""), (2, "qz")])
def test_a_double_click_counts_once_and_stop_needs_no_prompt(page, locked, clicks, left_in_box):
    button, answer, note = open_prompt_box(page, locked)
    entry = page.get_by_label("Prompt", exact=True)
    with locked.gate(20) as held:
        entry.fill("qz")
        button.dblclick()
        expect(answer).to_contain_text("qzqz")
        held()
        expect(note).to_have_text("Generating…")
        entry.fill(left_in_box)
        button.click(click_count=clicks)
        expect(note).to_have_text("Stopped.")
        expect(button).to_have_text("Send")


def test_a_crash_shows_after_many_requests_and_its_restart_stays_counted(page):
    with Server(runner=HASH_RUNNER, data_parallel_size=2, device_ids="0,1") as server:
        page.goto(server.url)
        page.locator("[data-process='mixed-1.0']").dblclick()
        wait_for(lambda: server.status()["launcher"]["uptime_s"] > 4, "the spare to age")
        killed = server.status()["time"]
        server.kill("mixed-1.0", signal.SIGSEGV)
        server.wait_restarts("mixed-1.0", 1)
        expect(fact(page, "Process id")).to_have_text(str(server.child("mixed-1.0")["pid"]))
        assert int(fact(page, "Up for").inner_text().removesuffix(" s")) <= server.status()["time"] - killed + 1

        page.get_by_role("button", name="Close").click()
        flood = {"prompt": [prompt(3)] * 100, "max_tokens": 1}
        while len(HTTP.get(f"{server.url}/v1/cluster/logs?name=mixed-1.0&limit=400").json()["lines"]) < 400:
            HTTP.post(f"{server.url}/v1/completions", json=flood, headers={"X-Request-Id": "early"}).raise_for_status()
        page.locator("[data-process='mixed-1.0']").click()
        log = page.locator("#log")
        expect(log).to_contain_text("Fatal Python error: Segmentation fault")
        expect(log.locator(".error")).to_contain_text(re.compile(r"killed by SIGSEGV.*loop\.py", re.DOTALL))
        expect(log.locator(".request")).to_have_count(0)
        assert "killed by SIGSEGV" in server.run("logs", "mixed-1.0", "-n", 300, "--no-requests").stdout
        assert HTTP.get(f"{server.url}/v1/cluster/logs?request=early&requests=false").status_code == 400

        page.get_by_label("with requests").check()
        expect(log.locator("p").last).to_contain_text("request early: placed")
        before = select(log.locator("p").last)
        HTTP.post(f"{server.url}/v1/completions", json=flood, headers={"X-Request-Id": "late"}).raise_for_status()
        expect(log).to_contain_text("request late: ")
        assert selection(page) == before

        box = log.bounding_box()
        page.mouse.move(box["x"] + 200, box["y"] + 50)
        page.mouse.down()
        page.mouse.move(20, box["y"] + 100)
        page.mouse.up()
        expect(log).to_be_visible()
        page.mouse.click(20, 20)
        expect(log).to_be_hidden()

        death = select(page.locator("#events p", has_text="SIGSEGV"))[0]
        assert server.run("scale", "--data-parallel-size=1").returncode == 0
        expect(page.locator(".replica h4")).to_have_text(["mixed-0"])
        others = server.child("mixed-0.0")["restarts"]  # It may restart to take over the free core.
        expect(figure(page, "Restarts")).to_have_text(str(1 + others))
        assert selection(page)[0] == death


def test_the_page_follows_one_cluster_after_another(page):
    settings = {"runner": HASH_RUNNER, "spares": False}
    log, note, lost = page.locator("#log"), page.locator("#answer-note"), page.locator("#lost")
    with Server(api_key=API_KEY, **settings) as first:
        settings["port"] = first.url.rpartition(":")[2]
        page.goto(first.url)
        expect(page.locator("#api-key")).to_be_visible()
    expect(lost).to_be_visible()
    expect(page.locator("#api-key")).to_be_hidden()

    with Server(served_model_name="second", **settings) as second:
        expect(page.locator("#model")).to_have_text("second")
        second.ask(prompt(50), model="second")
        second.kill("mixed-0.0")
        page.locator("[data-process='mixed-0.0']").click()
        expect(log).to_contain_text("SIGKILL")
        expect(page.locator(".line").nth(1)).to_have_attribute("d", re.compile("L"))  # a time to first token
        page.evaluate("freeze()")
    with Server(served_model_name="third", **settings) as third:
        page.evaluate("thaw()")
        expect(fact(page, "Process id")).to_have_text(str(third.child("mixed-0.0")["pid"]))
        expect(log).to_contain_text("mixed-0 is ready")
        assert "SIGKILL" not in log.inner_text()
        assert page.locator(".line").nth(1).get_attribute("d") == ""

        page.keyboard.press("Escape")
        with third.gate(100) as held:
            page.get_by_label("as a chat message").uncheck()
            enter(page, "Prompt", "qz")
            held()
            expect(page.locator("#answer")).not_to_be_empty()
            page.get_by_text("Launcher log").click()
            page.evaluate("hide(true)")
            third.process.kill()
            expect(note).to_have_text("Cut short. The launcher does not answer.")
    expect(page).to_have_title("Lost the launcher · Paddock")
    expect(page.locator("#detail-lost")).to_be_visible()
    page.get_by_label("with requests").check()
    expect(log).to_have_text("The log cannot be read. The launcher does not answer.")
    page.keyboard.press("Escape")
    enter(page, "Prompt", "qz")
    expect(note).to_have_text("The launcher does not answer.")


def test_each_host_is_listed_with_its_cards_and_its_workers(page, two_hosts):
    page.goto(two_hosts.url)
    own = two_hosts.status()["launcher"]["node"]
    usage = [re.compile(r"^\d+%$"), re.compile(r"^[\d.]+ [MG]iB$")]
    expect(page.locator("#hosts td")).to_have_text(
        [
            *(own, "up", "1", "0", *usage),
            *("gpu:1 NVIDIA Double", "", "1", "", "10%", "3% of 80 GiB"),
            *(LONG_HOST, "up", "1", "0", *usage),
            *("gpu:0 NVIDIA Double", "", "1", "", "0%", "1% of 80 GiB"),
        ]
    )
    expect(page.locator(".replica header")).to_have_text([f"prefill-0on {own}", f"decode-0on {LONG_HOST}"])
    expect(page.locator("[data-process='decode-0.0']")).to_contain_text(re.compile(r"gpu:0 .*KV pool[1-9]\d*% of"))
    page.locator(f"[data-process='cache-decode@{LONG_HOST}']").click()
    expect(fact(page, "Host")).to_have_text(LONG_HOST)


def test_a_hand_off_is_no_cache_hit(page, two_hosts):
    page.goto(two_hosts.url)
    expect(page.locator("#saving")).to_contain_text("48%")
    expect(row(page, "#tiers", "Device pools").nth(2)).to_have_text("48%")
    expect(page.locator("#tiers td:nth-child(4)")).to_have_text(["1,024", "0", "0"])


def test_rare_and_missing_fields_are_shown_as_they_are(page, two_hosts):
    """The page gets a real snapshot with those fields changed."""
    snapshot = two_hosts.status() | {"version": "1.2.3", "weights": f"/models/{MARKUP}", "dropped_log_lines": 1200}
    snapshot["hosts"][0]["cards"][0] |= {"total_bytes": None, "load_percent": None}
    snapshot["cache_managers"][0]["stuck_copies"] = 2
    snapshot["cache_managers"][1]["blocked_links"] = ["prefill-0"]
    snapshot["replicas"][1] |= {"draft_tokens": 400, "kept_draft_tokens": 300}
    pools = snapshot["cache_managers"][1]["pools"]
    pools.append(pools[0] | {"tier": "draft", "bytes": 3 << 30})
    decision = {"to": {"prefill": 3, "decode": 1}, "reason": MARKUP, "ago_s": 5}
    roles = {"prefill": {"replicas": 3, "desired": 4}}
    snapshot["autoscale"] = {"roles": roles, "holding": None, "last_decision": decision}
    page.route("**/v1/cluster", lambda route: route.fulfill(json=snapshot))
    page.goto(two_hosts.url)
    expect(page.locator(".autoscale")).to_have_text(re.compile(f"has 3 and wants 4.*3 prefill and 1 decode: {MARKUP}"))
    about = ["Version 1.2.3", f"Weights /models/{MARKUP}", "1,200 log lines dropped"]
    expect(page.locator("#about span")).to_have_text(about)
    expect(row(page, "#hosts", "gpu:1")).to_contain_text(["\N{EN DASH}", "2 GiB"])
    expect(page.locator("#cluster")).to_contain_text("Gets no KV from prefill-0")
    expect(page.locator(".drafts")).to_have_text(["75% of 400 drafted tokens kept"])
    expect(page.locator("#cluster")).to_contain_text("Draft pool of 3 GiB")
    expect(page.locator(".verdict")).to_contain_text(re.compile("Serving.*has a blocked link.*has a stuck copy"))
    snapshot |= {"version": None, "weights": None, "dropped_log_lines": 0}
    expect(page.locator("#about")).to_be_hidden()


def test_a_tap_reads_a_chart_until_the_next_one(page, two_hosts):
    page.set_viewport_size({"width": 320, "height": 640})
    page.goto(two_hosts.url)
    page.locator(".plot:has(svg)").first.tap()
    page.evaluate("nextPoll()")
    assert page.locator(".cursor").count() == 4
    assert page.evaluate("unreadable()") == []
    page.locator("h1").tap()
    expect(page.locator(".cursor")).to_have_count(0)


def test_all_text_can_be_read_at_every_width_and_in_every_colour(page, two_hosts):
    page.goto(two_hosts.url)
    expect(page.locator("#hosts .card")).to_have_count(2)
    page.evaluate("freeze()")
    for width in (320, 360, 500, 700, 840, 1100, 1280):
        page.set_viewport_size({"width": width, "height": 740})
        wait_for(lambda: page.evaluate("chartsFit()"), "the charts to be drawn again")
        assert page.evaluate("unreadable()") == [], width
    for scheme, tone in itertools.product(["light", "dark"], ["good", "busy", "warn", "bad"]):
        page.emulate_media(color_scheme=scheme)
        page.evaluate("tone => paintStates(tone)", tone)
        assert page.evaluate("unreadable()") == [], (scheme, tone)
    page.set_viewport_size({"width": 320, "height": 740})
    page.locator(f"[data-process='cache-decode@{LONG_HOST}']").click()
    expect(page.locator("#log time").first).to_be_visible()
    assert page.evaluate("unreadable(document.querySelector('dialog'))") == []


def test_a_lost_host_leaves_the_page(page, two_hosts):
    """The cluster is not whole afterwards, so this comes last."""
    page.goto(two_hosts.url)
    page.locator("[data-process='decode-0.0']").click()
    two_hosts.agent.process.kill()
    expect(page.locator("#detail-state")).to_have_text("removed")
    expect(page.locator(".verdict")).to_contain_text("1 replica waiting for a host")
    expect(page.locator("#hosts .card")).to_have_count(1)
    expect(page.locator("#events")).to_contain_text(f"host {LONG_HOST} is lost")
