"""Tells failures of a disk, a bucket or the network from faults in code, and those that may pass from the rest."""

import errno
import os
import re
from collections.abc import Sequence
from dataclasses import replace

from tpu_ray.core.errors import Cause, Diagnosis
from tpu_ray.core.files import NO_GRPC, grpc_fix

_CAUSED = "\nThe above exception was the direct cause of the following exception:\n"
_DURING = "\nDuring handling of the above exception, another exception occurred:\n"
_EXCEPTION = re.compile(r"^[A-Za-z_][\w.]*(?::.*|$)", re.M | re.S)
# A KeyError may quote such words too, so the exception must come from input or output.
_FROM_IO = re.compile(
    r"[\w.]*(?:OSError|Permission|Connect|Timeout|BrokenPipe|HTTP|Http|URLError|IncompleteRead|ChunkedEncoding"
    r"|AccessDenied|ProtocolError|ServerDisconnected|gaierror|ClientError|ClientResponseError|ClientPayloadError"
    r"|google\.(?:api_core|auth)\.|tensorflow\.python\.framework\.errors)"
    r"|.*(?:\[Errno -?\d+\]|\(os error \d+\)|os_error_code=|http_response_code=|HTTP response code|curl_code=)",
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
_TOO_OFTEN = _any_of([], _http("429"), "Too ?Many ?Requests|exceeded the rate limit")
_MAY_PASS = _any_of(
    [
        *(errno.EIO, errno.EREMOTEIO, errno.ESTALE, errno.ENOTCONN, errno.ETIMEDOUT, errno.EPIPE),
        *(errno.ECONNRESET, errno.ECONNREFUSED, errno.ECONNABORTED),
        *(errno.EHOSTDOWN, errno.EHOSTUNREACH, errno.ENETDOWN, errno.ENETUNREACH),
    ],
    _http("408|429|500|502|503|504"),
    r"\[Errno 5\]|Connect\w*Error|(?:Read|Connect|FS)Timeout|timed out|Disconnected|Cannot connect to host",
    r"IncompleteRead|ChunkedEncodingError|ProtocolError|ClientPayloadError|TransportError",
    r"Couldn't resolve host|Timeout was reached",
    r"Temporary failure in name resolution|Service ?Unavailable|Too ?Many ?Requests|UnavailableError",
    NO_GRPC.pattern,
    "503 DNS resolution failed",
)
_DAMAGED = re.compile(
    r"PytorchStreamReader failed|Error while deserializing header|(?:corrupted|truncated) record at"
    r"|Compressed file ended before|pickle data was truncated|invalid load key|DATA_LOSS: Error (?:reading|opening)"
)
_DAMAGED_FIX = "A file is damaged or cut short. Copy or download it again, or go back to an earlier checkpoint."
_BUSY_SERVER = re.compile(_http("500|502|503|504"))


def storage_fix(error: str) -> str:
    if _FULL.search(error) or "ephemeral-storage" in error:
        return "The disk or its quota is full. Make room there (see `df -h`), or write elsewhere, and run it again."
    if re.search(r"scope\(s\) are not authorized|insufficient authentication scopes|Insufficient Permission", error):
        return (
            "The VM's scopes don't allow this, whatever its account may do. Create it with `--scopes=cloud-platform`."
        )
    if lacking := re.search(r"([\w.+-]+@[\w.-]+)?\W*does not have (storage\.[\w.]+)", error):
        return f"Grant {lacking[1] or 'the account'} a role on that bucket that has `{lacking[2]}`, and run it again."
    if NO_GRPC.search(error):
        return grpc_fix()
    if _DENIED.search(error):
        return "Access is refused. Give the hosts' user or service account the right to use it, and run it again."
    if _TOO_OFTEN.search(error):
        return "The server limits how often it is asked. Have one host alone write each file, or ask less often."
    if _BUSY_SERVER.search(error):
        return "The server failed or is overloaded. Run it again. If it recurs, read or write less at once."
    return "Check that the disk, bucket or server can be reached from that host, and run it again once it can."


def diagnose_storage(error: str, summary: str) -> Diagnosis | None:
    """For the text of an error that is known to come from a read or a write. None if it is of no kind known here."""
    is_permanent = bool(_FULL.search(error) or (_DENIED.search(error) and not NO_GRPC.search(error)))
    if not is_permanent and not _MAY_PASS.search(error):
        return None
    return Diagnosis(Cause.STORAGE_ERROR, summary, storage_fix(error), permanent=is_permanent)


def diagnose_storage_errors(chain: Sequence[tuple[str, bool]], summary: str) -> Diagnosis | None:
    """For any exceptions, each with whether the next was only raised while it was being handled."""
    handled = max((at for at, (_, was_handled) in enumerate(chain) if was_handled), default=-1)
    # A mistake in an error handler is the code's fault, but libraries do fail while cleaning up after a full disk.
    errors = [error for at, (error, _) in enumerate(chain) if at > handled or _FULL.search(error)]
    found = diagnose_storage("\n".join(error for error in errors if _FROM_IO.match(error)), summary)
    if not found and any(map(_DAMAGED.search, errors)):
        return Diagnosis(Cause.STORAGE_ERROR, summary, _DAMAGED_FIX, permanent=True)
    return found


def diagnose_storage_exception(traceback: str, summary: str) -> Diagnosis | None:
    """For any exception, with those that it was raised from."""
    parts = traceback.split(_DURING)
    chain = [(error, at < len(parts)) for at, part in enumerate(parts, 1) for error in _exceptions(part)]
    found = diagnose_storage_errors(chain, summary)
    return found and replace(found, evidence=traceback)


def _exceptions(traceback: str) -> list[str]:
    """Each one's type and message, without its frames."""
    return [found[0].strip() for part in traceback.split(_CAUSED) if (found := _EXCEPTION.search(part))]
