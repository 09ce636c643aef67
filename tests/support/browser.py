"""The preview's server, and a headless Chromium on it."""

import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager

from mmsp.distributed.launch import free_port

_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@contextmanager
def preview(*arguments, cwd=None):
    """Yields its address."""
    port = free_port()
    with subprocess.Popen(
        [sys.executable, "-m", "mmsp.preview", *arguments, f"server_port={port}"], cwd=cwd, env=os.environ
    ) as server:
        try:
            deadline = time.monotonic() + 120
            while True:
                assert server.poll() is None and time.monotonic() < deadline, "the preview did not start"
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()


@contextmanager
def page_at(address, **options):
    """Requests to anywhere else are blocked, and listed in `page.elsewhere`."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=_FLAGS)
        page = browser.new_page(viewport={"width": 1366, "height": 900}, **options)
        page.elsewhere = []
        page.route(
            lambda url: not url.startswith(address),
            lambda route: (page.elsewhere.append(route.request.url), route.abort()),
        )
        page.set_default_timeout(60_000)
        page.goto(address)
        yield page
        browser.close()


def choose(page, label, option):
    page.get_by_label(label, exact=True).click()
    page.get_by_role("option", name=option, exact=True).click()


def reload_with_late_dropdowns(page):
    """As over a slow link: the rest of the page is at work before Gradio says that all of it has loaded."""
    held = []

    def hold(route):
        response = route.fetch()
        if "allow_custom_value" in response.text():
            held.append((route, response))
        else:
            route.fulfill(response=response)

    page.route(scripts := "**/assets/Index-*.js", hold)
    page.reload(wait_until="commit")
    page.locator("#row-view").wait_for(state="attached")
    page.wait_for_timeout(1000)
    assert held
    for route, response in held:
        route.fulfill(response=response)
    page.unroute(scripts)
