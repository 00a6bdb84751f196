"""The dashboard of real clusters, in headless Chromium."""

import os
import shutil
import signal

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.cluster.harness import DEADLINE_S, HASH_RUNNER, Server, in_background, prompt, wait_for

OFFLINE = "--disable-gpu --disable-quic --disable-background-networking --disable-component-update --disable-sync"
MARKUP = "<hr id=x>"  # No character comes twice, so the echo model repeats it.
API_KEY, ADMIN_KEY = "chat", "clé-钥"


@pytest.fixture(scope="module")
def browser():
    if not shutil.which("chromium"):
        pytest.skip("needs: apt-get install chromium fonts-dejavu-core")
    expect.set_options(timeout=1000 * DEADLINE_S)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE.split())


@pytest.fixture
def page(browser):
    with browser.new_context() as context:
        context.set_default_timeout(1000 * DEADLINE_S)
        page, errors = context.new_page(), []
        page.on("pageerror", lambda error: errors.append(error))
        yield page
        assert not errors


@pytest.fixture(scope="module")
def locked():
    settings = {"runner": "tests.cluster.gated_echo:GatedEchoRunner", "served_model_name": MARKUP, "max_restarts": 100}
    with Server(api_key=API_KEY, env={"PADDOCK_ADMIN_KEY": ADMIN_KEY}, spares=False, **settings) as server:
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


def test_a_worker_goes_down_and_comes_back(page):
    complaints, urls = [], []
    page.on("console", lambda message: complaints.append(message.text))
    page.on("request", lambda request: urls.append(request.url))
    with Server(runner=HASH_RUNNER, prefill=1, decode=1, device_ids="0,1", spares=False) as server:
        page.goto(server.url)
        worker, verdict = page.locator("[data-process='decode-0.0']"), page.locator(".verdict")
        expect(page.locator(".role h3")).to_have_text(["Prefill", "Decode"])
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
