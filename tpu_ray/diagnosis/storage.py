"""Tells failures of a disk, a bucket or the network from faults in code, and those that may pass from the rest."""

import errno
import os
import re
from dataclasses import replace

from tpu_ray.core.errors import Cause, Diagnosis

_CAUSED = "\nThe above exception was the direct cause of the following exception:\n"
_DURING = "\nDuring handling of the above exception, another exception occurred:\n"
_EXCEPTION = re.compile(r"^[A-Za-z_][\w.]*(?::.*|$)", re.M | re.S)
# A KeyError may quote such words too, so the exception must come from input or output.
_FROM_IO = re.compile(
    r"[\w.]*(?:OSError|Permission|Connect|Timeout|BrokenPipe|HTTP|Http|URLError|IncompleteRead|ChunkedEncoding"
    r"|ProtocolError|ServerDisconnected|gaierror|ClientError|ClientResponseError|ClientPayloadError"
    r"|google\.(?:api_core|auth)\.|tensorflow\.python\.framework\.errors)"
    r"|.*(?:\[Errno -?\d+\]|\(os error \d+\)|os_error_code=|http_response_code=)",
    re.S,
)


def _any_of(codes: list[int], *patterns: str) -> re.Pattern[str]:
    """Each code in the system's words, and as `OSError(code)` prints it."""
    own = [rf"{re.escape(os.strerror(code))}|OSError: {code}$" for code in codes]
    return re.compile("|".join([*own, *patterns]), re.M)


def _http(statuses: str) -> str:
    before = r"(?i:http|status|code|error|forbidden|unavailable)[^\w\n/]{1,4}"
    after = r" (?:Client Error|Server Error|Forbidden|Unauthorized|GET|POST|PUT)"
    return rf"{before}(?:{statuses})(?![\w/.-]\w)\b|\b(?:{statuses}){after}|, (?:{statuses})$"


_FULL = _any_of([errno.ENOSPC, errno.EDQUOT, errno.EFBIG])
_DENIED = _any_of(
    [errno.EACCES, errno.EROFS],
    _http("401|403"),
    r"Forbidden|PERMISSION_DENIED|PermissionDenied|UNAUTHENTICATED|AccessDenied",
)
_MAY_PASS = _any_of(
    [
        *(errno.EIO, errno.EREMOTEIO, errno.ESTALE, errno.ENOTCONN, errno.ETIMEDOUT, errno.EPIPE),
        *(errno.ECONNRESET, errno.ECONNREFUSED, errno.ECONNABORTED),
        *(errno.EHOSTDOWN, errno.EHOSTUNREACH, errno.ENETDOWN, errno.ENETUNREACH),
    ],
    _http("408|429|500|502|503|504"),
    r"\[Errno 5\]|Connect\w*Error|(?:Read|Connect|FS)Timeout|timed out|Disconnected|Cannot connect to host",
    r"IncompleteRead|ChunkedEncodingError|ProtocolError|ClientPayloadError|TransportError",
    r"Temporary failure in name resolution|Service ?Unavailable|Too ?Many ?Requests|UnavailableError",
)


def diagnose_storage(error: str, summary: str) -> Diagnosis | None:
    """For the text of an error that is known to come from a read or a write. None if it is of no kind known here."""
    if _FULL.search(error):
        fix = "The disk or its quota is full. Make room there (see `df -h`), and run it again."
    elif _DENIED.search(error):
        fix = "Access is refused. Give the hosts' user or service account the right to use it, and run it again."
    elif _MAY_PASS.search(error):
        fix = "Check that the disk, bucket or server can be reached from that host, and run it again once it can."
        return Diagnosis(Cause.STORAGE_ERROR, summary, fix)
    else:
        return None
    return Diagnosis(Cause.STORAGE_ERROR, summary, fix, permanent=True)


def diagnose_storage_exception(traceback: str, summary: str) -> Diagnosis | None:
    """For any exception, with those that it was raised from."""
    *handled, last = traceback.split(_DURING)
    errors = _exceptions(last)
    # A mistake in an error handler is the code's fault, but libraries do fail while cleaning up after a full disk.
    errors += [error for part in handled for error in _exceptions(part) if _FULL.search(error)]
    found = diagnose_storage("\n".join(error for error in errors if _FROM_IO.match(error)), summary)
    return found and replace(found, evidence=traceback)


def _exceptions(traceback: str) -> list[str]:
    """Each one's type and message, without its frames."""
    return [found[0].strip() for part in traceback.split(_CAUSED) if (found := _EXCEPTION.search(part))]
