"""The dashboard's access control, and its page in a browser."""

import os
import re
import shutil
import threading

import httpx
import pytest
from selenium import webdriver

from fedrad import Dashboard, UserError
from fedrad_common.transport.address import find_free_port
from fedrad_server.run.directory import RunDirectory
from fedrad_server.workflows.launch import serve_run
from tests.support import processes
from tests.support.federation import SiteExit, ThreadFederation, inject_once, match_stage
from tests.support.processes import wait_until

TOKEN = "0123456789abcdef"


def send_request(port, path="/", host="127.0.0.1", method="GET", **options):
    return httpx.request(
        method, f"http://{host}:{port}{path}", trust_env=False, timeout=60, **options
    )


def test_without_a_token_it_is_loopback_only_and_read_only(finished_run):
    port = find_free_port()
    with Dashboard(port).serve_run(finished_run.path):
        status = send_request(port, "/status.json").json()
        assert (status["state"], status["round"]) == ("finished", 5)
        # The first model is sent as float32, and each round's increment as one byte per weight.
        model_bytes = (finished_run.path / "model/model.safetensors").stat().st_size
        assert status["site_details"]["north"]["bytes_down"] > 2 * model_bytes
        assert send_request(port, headers={"Host": "elsewhere.example"}).status_code == 403
        assert send_request(port, method="POST").status_code == 405
        assert (
            send_request(port, "/docs").status_code
            == send_request(port, "/../study.yaml").status_code
            == 404
        )
        with pytest.raises(httpx.ConnectError):
            send_request(port, host="127.0.0.2")
        with (
            pytest.raises(UserError, match="cannot listen"),
            Dashboard(port).serve_run(finished_run.path),
        ):
            pass


def test_with_a_token_every_request_requires_it(finished_run):
    with pytest.raises(UserError, match="at least 16"):
        Dashboard(token="short")
    port = find_free_port()
    with Dashboard(port, TOKEN).serve_run(finished_run.path):
        for invalid_query in ("", "?token=", "?token=é", f"?token={TOKEN}0"):
            assert (
                send_request(port, f"/{invalid_query}").status_code
                == send_request(port, f"/status.json{invalid_query}").status_code
                == 401
            )
        assert (
            send_request(port, f"/status.json?token={TOKEN}", host="127.0.0.2").status_code == 200
        )


@pytest.fixture
def browser():
    browser_path, driver_path = shutil.which("chromium"), shutil.which("chromedriver")
    if not (browser_path and driver_path):
        pytest.skip("chromium and chromedriver are not installed")
    options = webdriver.ChromeOptions()
    options.binary_location = browser_path
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking "
    flags += "disable-component-update disable-sync no-proxy-server"
    if os.geteuid() == 0:
        flags += " no-sandbox"
    for flag in flags.split():
        options.add_argument(f"--{flag}")
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver_path)) as chrome:
        yield chrome


@pytest.mark.slow
def test_a_browser_follows_a_run_to_its_end(tmp_path, browser):
    html_label = "<img src=x onerror=alert(1)>"
    federation = ThreadFederation(
        tmp_path, "abcd", rounds=4, deadline="60 s", labels={1: html_label}
    )
    gates, port = {2: threading.Event(), 4: threading.Event()}, find_free_port()

    def wait_at_gates(message, handle):
        for round_number, gate in gates.items():
            if match_stage("train", round_number)(message):
                gate.wait(60)
        return handle(message)

    def wait_for_text(pattern):
        return wait_until(
            lambda: re.search(pattern, browser.execute_script("return document.body.innerText")), 60
        )

    def revoke_and_exit(message, handle):
        federation.server.revoke_site("d")
        raise SiteExit

    federation.start_site("a", wait_at_gates)
    federation.start_site("b")
    federation.start_site("c")
    federation.start_site("d", inject_once(match_stage("train", 3), revoke_and_exit))
    arguments = (federation.server, RunDirectory(tmp_path / "run"))
    server = threading.Thread(
        target=serve_run, args=arguments, kwargs={"dashboard": Dashboard(port)}
    )
    server.start()
    wait_until(lambda: "Round 1/4" in federation.read_events())
    browser.get(f"http://127.0.0.1:{port}/")
    browser.execute_script("window.neverReloaded = true")
    wait_for_text(r"1 of 4, about \d+ s left")
    wait_for_text(r"Training in round 2[\s\S]*a\s+working[\s\S]*b\s+connected")
    gates[2].set()
    wait_for_text(r"3 of 4[\s\S]*d\s+was revoked")
    wait_for_text(re.escape(html_label))
    assert len(browser.find_elements("css selector", "svg")) == 3
    assert not browser.find_elements("css selector", "img")
    assert not browser.get_log("browser")
    loaded_urls = browser.execute_script(
        "return performance.getEntriesByType('resource').map(e => e.name)"
    )
    assert set(loaded_urls) == {f"http://127.0.0.1:{port}/"}
    gates[4].set()
    server.join()
    wait_for_text(r"no longer answers[\s\S]*finished")
    assert browser.execute_script("return window.neverReloaded")
    assert re.search(
        r"State +finished[\s\S]*d +revoked",
        processes.run_fedrad("server", "status", tmp_path / "server"),
    )
