"""The system's Chromium, able to reach loopback and nothing else."""

import re
import shutil
from contextlib import contextmanager
from urllib.parse import urlsplit

import pytest

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
needs_chromium = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on PATH: apt-get install chromium")
_CONFINED = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"]
_TIMEOUT_MS = 30_000
# For these, Ray's dashboard would look for servers on this machine that are not the test's own.
_OTHERS_SERVERS = re.compile(r"/api/(grafana|prometheus)_health")


@contextmanager
def page_at(url):
    """Requests to any other origin are refused."""
    from playwright.sync_api import expect, sync_playwright

    def is_foreign(other):
        return urlsplit(other).netloc != urlsplit(url).netloc or bool(_OTHERS_SERVERS.search(other))

    expect.set_options(timeout=_TIMEOUT_MS)
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=CHROMIUM, args=_CONFINED) as app:
        page = app.new_page(viewport={"width": 1200, "height": 800})
        page.set_default_timeout(_TIMEOUT_MS)
        page.route(is_foreign, lambda route: route.abort())
        page.goto(url)
        yield page
