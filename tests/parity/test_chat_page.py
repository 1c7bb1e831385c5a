"""The server's chat page, in Chromium."""

import functools
import http.server
import json
import shutil
import threading

import pytest
from playwright.sync_api import expect, sync_playwright
from serving import quern_server

MARKUP = "<img src=x onerror=document.title=1><b>bold</b>"
PATIENCE = 60_000  # ms


@pytest.fixture(scope="module")
def server(bin_dir, smollm2):
    with quern_server(bin_dir / "quern", smollm2, "--name", "smol", "--api-key", "sesame") as running:
        yield running


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium")
    if program is None:
        pytest.skip("chromium is not on PATH")
    expect.set_options(timeout=PATIENCE)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--no-proxy-server"])


@pytest.fixture
def page(browser, server):
    page, faults = browser.new_page(), []
    page.on("pageerror", lambda error: faults.append(error))
    page.goto(server.url)
    expect(page.get_by_role("alert")).to_contain_text("API key")
    page.get_by_label("API key").fill("sesame")
    page.get_by_label("API key").press("Enter")
    expect(page.get_by_label("Model")).to_have_value("smol")
    page.get_by_text("Settings").click()
    page.get_by_label("Temperature").fill("0")
    yield page
    page.close()
    assert faults == []


def say(page, text):
    """Returns the body of the request."""
    page.get_by_label("Message").fill(text)
    with page.expect_request("**/chat/completions") as sent:
        page.get_by_label("Message").press("Enter")
    return sent.value.post_data_json


def adding(page, **fields):
    """Adds fields to the page's requests, to decide what the model says."""
    page.route(
        "**/chat/completions",
        lambda route: route.continue_(post_data=json.dumps(route.request.post_data_json | fields)),
    )


def test_a_conversation_keeps_its_turns_but_not_a_refused_one(page):
    page.get_by_label("Most tokens").fill("12")
    say(page, "What is the capital of France?")
    expect(page.locator(".content")).to_contain_text("Paris")
    expect(page.get_by_role("button", name="Send")).to_be_visible()
    page.get_by_label("Temperature").fill("9")
    sent = say(page, "And of Norway?")
    assert [message["role"] for message in sent["messages"]] == ["user", "assistant", "user"]
    expect(page.get_by_role("alert")).to_contain_text("temperature must be")
    expect(page.get_by_label("Message")).to_have_value("And of Norway?")
    expect(page.locator(".turn")).to_have_count(2)
    page.get_by_role("button", name="New chat").click()
    assert len(say(page, "Hello")["messages"]) == 1


def test_markup_stays_text(page):
    adding(page, response_format={"type": "json_schema", "json_schema": {"name": "x", "schema": {"const": MARKUP}}})
    say(page, MARKUP)
    expect(page.locator(".content")).to_have_text(f'"{MARKUP}"')
    expect(page.locator(".user")).to_have_text(MARKUP)
    assert page.locator("#log img, #log b").count() == 0
    assert page.title() == "quern"


def test_stop_frees_the_slot(page):
    adding(page, ignore_eos=True, max_tokens=8000)
    say(page, "Count.")
    expect(page.locator(".content")).not_to_be_empty()
    page.get_by_role("button", name="Stop").click()
    expect(page.get_by_role("button", name="Send")).to_be_visible()
    page.evaluate("""async () => {
        for (let tries = 0; (await (await fetch("health")).json()).pending > 0; ++tries) {
            if (tries > 600) throw new Error("the reply goes on");
            await new Promise(resolve => setTimeout(resolve, 50));
        }
    }""")
    expect(page.get_by_role("alert")).to_be_empty()


def test_another_sites_page_is_refused(browser, server, tmp_path):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as site:
        threading.Thread(target=site.serve_forever, daemon=True).start()
        page = browser.new_page()
        page.goto(f"http://127.0.0.1:{site.server_port}/")
        # A browser sends this without asking the server first. A missing key alone would give 401.
        with page.expect_response("**/completions") as answer:
            post = "url => void fetch(url, {method: 'POST', mode: 'no-cors', body: '{}'}).catch(() => {})"
            page.evaluate(post, server.url + "/v1/completions")
        assert answer.value.status == 403
        page.close()
        site.shutdown()
