"""Which exceptions are failures of storage or the network, and which of those may pass."""

import errno

import pytest

from tests.unit.explain_cases import traceback
from tests.unit.test_explain import CHAIN, SECONDARY
from tpu_ray.core.messages import Raised
from tpu_ray.diagnosis.failure import diagnose_failure

CAUSED = "\nThe above exception was the direct cause of the following exception:\n\n"
FULL = traceback("OSError: [Errno 28] No space left on device")
FAILING = traceback("OSError: [Errno 5] Input/output error: '/mnt/a.bin'")


def verdict(text):
    text = text if text.startswith("Traceback") else traceback(text)
    found = diagnose_failure(1, Raised(text.strip().splitlines()[-1], text), "train")
    return found.cause, found.permanent


@pytest.mark.parametrize(
    "text",
    [
        FAILING,
        f"OSError: {OSError(errno.EIO)}",
        "OSError: [Errno 5] the disk hiccuped",
        "OSError: [Errno 116] Stale file handle",
        "OSError: [Errno 107] Transport endpoint is not connected: '/gcs/a'",
        "ConnectionResetError: [Errno 104] Connection reset by peer",
        "TimeoutError: The read operation timed out",
        "urllib.error.URLError: <urlopen error [Errno -3] Temporary failure in name resolution>",
        "urllib.error.HTTPError: HTTP Error 503: Service Unavailable",
        "requests.exceptions.HTTPError: 502 Server Error: Bad Gateway for url: http://data/a",
        "requests.exceptions.ConnectionError: HTTPConnectionPool(host='data', port=80): Max retries exceeded",
        "gcsfs.retry.HttpError: Backend Error, 503",
        "google.api_core.exceptions.TooManyRequests: 429 GET https://storage/a: slow down",
        "OSError: Caught OSError in DataLoader worker process 0.\nOriginal " + FAILING,
        FAILING + CAUSED + traceback("RuntimeError: could not load shard 7"),
    ],
)
def test_an_outage_may_pass(text):
    assert verdict(text) == ("storage_error", False)


@pytest.mark.parametrize(
    "text",
    [
        FULL,
        "OSError: [Errno 122] Disk quota exceeded",
        "safetensors_rust.SafetensorError: Error while serializing: I/O error: No space left on device (os error 28)",
        FULL + CHAIN + traceback("RuntimeError: [enforce fail at inline_container.cc:664] . unexpected pos 64 vs 0"),
        "OSError: [Errno 30] Read-only file system: '/data/a'",
        "PermissionError: [Errno 13] Permission denied: '/data/a'",
        "OSError: Forbidden: b/bucket/o/a\nme@project does not have storage.objects.get access",
        "gcsfs.retry.HttpError: Anonymous caller does not have access, 401",
        "requests.exceptions.HTTPError: 403 Client Error: Forbidden for url: http://data/a",
    ],
)
def test_a_full_disk_or_a_refusal_will_not(text):
    assert verdict(text) == ("storage_error", True)


@pytest.mark.parametrize(
    "text",
    [
        "FileNotFoundError: [Errno 2] No such file or directory: 'error_403.txt'",
        "OSError: cannot identify image file 'status/503.jpg'",
        "KeyError: 'Connection refused'",
        "ValueError: label 403 Forbidden is not a class",
        "requests.exceptions.HTTPError: 404 Client Error: Not Found for url: http://data/500",
        traceback("NameError: name 'log' is not defined", source="log('[Errno 5] Input/output error')"),
        FAILING + CHAIN + traceback("NameError: name 'retry' is not defined"),
    ],
)
def test_a_mistake_in_the_code_stays_one(text):
    assert verdict(text)[0] == "user_error"


def test_a_lost_peer_is_no_outage():
    assert verdict(SECONDARY)[0] == "peer_failed"
