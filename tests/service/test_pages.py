"""The playground and /docs, in Chromium. SCREENSHOTS names a directory to save them in."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

import opserve
from tests.support.processes import start_server_without_store

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
OFFLINE_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


@pytest.fixture(scope="module")
def service():
    with opserve.local() as client:
        client.put_tensor("waves", np.sin(np.arange(60)[:, None] / 5) * np.cos(np.arange(90) / 9))
        yield client


@pytest.fixture(scope="module")
def browser():
    if not (path := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("there is no Chromium on PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=path, args=OFFLINE_FLAGS)


@pytest.fixture
def page(browser, service, request):
    page, errors = browser.new_page(viewport={"width": 1280, "height": 860}), []
    expect.set_options(timeout=30_000)
    page.on("pageerror", lambda error: errors.append(error))
    page.route(
        lambda url: not url.startswith(service.url),
        lambda route: (errors.append(route), route.abort()),
    )
    yield page
    if directory := os.environ.get("SCREENSHOTS"):
        page.screenshot(path=f"{directory}/{request.node.name}.png")
    page.close()
    assert not errors


@pytest.fixture
def playground(page, service):
    page.goto(service.url)
    expect(page.get_by_role("alert")).to_contain_text("needs an API key")
    page.get_by_label("API key").fill(service.api_key)
    page.get_by_role("button", name="Use key").click()
    expect(page.locator("#timings")).to_contain_text("compute")
    return page


def test_the_playground_works_without_a_store(browser, tmp_path):
    with start_server_without_store(tmp_path) as url, browser.new_page() as page:
        page.goto(url)
        expect(page.locator("#timings")).to_contain_text("compute", timeout=30_000)
        expect(page.locator("#tensors")).to_contain_text("has no store")


def locate_cells(page):
    return page.locator(".values span")


def submit_call(page, inputs, attrs="{}"):
    page.locator("#inputs").fill(inputs)
    page.locator("#attrs").fill(attrs)
    page.get_by_role("button", name="Run").click()


def test_an_example_runs_forward_and_as_a_gradient(playground):
    playground.locator("#op").select_option("cummin")
    expect(locate_cells(playground)).to_have_text(list("31110113"))
    playground.locator("#kind").select_option("grad")
    expect(locate_cells(playground)).to_have_text(["1.0", "2.0", "0.0", "1.0"])
    playground.locator("#op").select_option("multiply")
    playground.locator("#kind").select_option("value_and_grad")
    playground.locator("#sens").fill("[[10, 1]]")
    submit_call(playground, "[[1, 2], [3.0, 4.0]]")
    expect(locate_cells(playground)).to_have_text(["3.0", "8.0", "10.0", "2.0"])
    expect(playground.locator("h3")).to_contain_text(["Output 0", "Gradient for input 1"])
    expect(playground.locator("#devices")).to_contain_text("cpu")


def test_numbers_stay_exact_and_errors_are_text(playground):
    playground.locator("#op").select_option("add")
    submit_call(playground, "[[9007199254740993], 2]")
    expect(locate_cells(playground)).to_have_text(["9007199254740995"])
    submit_call(playground, '[{"ref": "<b>x</b>"}, 1]')
    expect(playground.get_by_role("alert")).to_contain_text("<b>x</b>")
    submit_call(playground, "[1,")
    expect(playground.get_by_role("alert")).to_contain_text("not JSON")


def test_a_stored_tensor_is_shown_as_a_heat_map(playground):
    playground.locator("#op").select_option("sqrt")
    playground.get_by_role("button", name="Use as first input").click()
    expect(playground.locator("#outputs")).to_contain_text("float64 (60, 90)")
    expect(playground.locator("canvas")).to_have_attribute("width", "90")
    expect(playground.locator("figcaption")).to_contain_text("not finite")


def test_the_copied_calls_run(playground, service):
    playground.locator("#op").select_option("max")
    submit_call(playground, '[[[1.0, "Infinity"], [3.5, 4.25]]]', '{"axis": 0, "keepdims": true}')
    environment = {**os.environ, "OPSERVE_API_KEY": service.api_key, "no_proxy": "*"}
    for name, command in {"curl": ["sh", "-c"], "Python": [sys.executable, "-c"]}.items():
        playground.get_by_role("button", name=f"Copy as {name}").click()
        code = playground.locator("#snippet").text_content()
        printed = subprocess.check_output([*command, code], env=environment, text=True).lower()
        assert service.api_key not in code and "3.5" in printed and "inf" in printed


def test_the_reference_works_offline(page, service):
    page.goto(f"{service.url}/docs")
    page.get_by_placeholder("Filter by tag").fill("health")
    page.locator('[data-path="/health/ready"]').click()
    page.get_by_role("button", name="Try it out").click()
    page.get_by_role("button", name="Execute").click()
    expect(page.locator(".live-responses-table")).to_contain_text('"ready"')
