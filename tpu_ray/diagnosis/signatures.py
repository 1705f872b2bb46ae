"""Matches text against the known errors, and decides which match is the first cause."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache

from tpu_ray.core.errors import Cause, Diagnosis
from tpu_ray.core.settings import respelled
from tpu_ray.diagnosis.known_errors import SIGNATURES
from tpu_ray.diagnosis.known_errors.fixes import FIXES
from tpu_ray.diagnosis.known_errors.signature import Role, Signature
from tpu_ray.diagnosis.logs.phrases import Phrase, PhraseIndex, expand, squeeze
from tpu_ray.diagnosis.logs.streams import ProcessLog, Traceback, split_by_process, without_prefixes
from tpu_ray.diagnosis.logs.windows import CHUNK_BYTES, Window, windows

MAX_STREAMS = 4096
"""Per signature. More than any slice has hosts; it bounds memory where every line has a new prefix."""

_USER_EXCEPTION = Signature(Cause.USER_ERROR, Role.SYMPTOM, "The program raised an exception.", [])
_RUNTIME_EXCEPTION = Signature(
    Cause.UNKNOWN, Role.AFTERMATH, "The job ended with an error that is not a known one.", [], seen_by_peer=True
)
_OWN_REPORTS: dict[Cause, Signature] = {
    cause: Signature(
        cause,
        Role.SYMPTOM,
        "tpu-ray diagnosed this when it happened.",
        # Only a name with an underscore is unlikely to start someone else's line.
        [f"^{cause} on host", f"GangError: {cause}", *([f"^{cause}:"] if "_" in cause else [])],
    )
    for cause in Cause
    if cause not in (Cause.UNKNOWN, Cause.PEER_FAILED)
}

_NOT_THE_USERS_TYPE = re.compile(r"KeyboardInterrupt|SystemExit|^ray\.(?!.*RayTaskError)|BrokenProcessPool|ChildFailed")
_NOT_THE_USERS_MESSAGE = re.compile(
    r"\b(?:INTERNAL|UNKNOWN|UNAVAILABLE|DEADLINE_EXCEEDED|ABORTED|CANCELLED|DATA_LOSS|FAILED_PRECONDITION"
    r"|RESOURCE_EXHAUSTED)\b|\.(?:cc|cpp|h):\d"
)
_PREFIXED_HOSTS = re.compile(r"\[hosts? ([\d, -]+)")
_REPORTED_HOSTS = re.compile(rf"(?:{'|'.join(Cause)}) on hosts? ([\d, -]+)")
_RANGE = re.compile(r"(\d{1,5})(?:-(\d{1,5}))?")

_LOG_ORDER = {Role.CAUSE: 0, Role.SYMPTOM: 1, Role.DEATH: 2, Role.HINT: 3, Role.SECONDARY: 4, Role.AFTERMATH: 5}

Position = tuple[int, int]


@dataclass
class _Match:
    """Where one stream first showed one signature."""

    signature: Signature
    stream: str
    position: Position
    evidence: str
    role: Role


def recognise(text: str) -> Diagnosis | None:
    """The best match for one host's traceback or last output. None for an ordinary exception, or for no match."""
    pieces = (text[start : start + CHUNK_BYTES] for start in range(0, len(text), CHUNK_BYTES))
    matches = _ranked(_find_matches(windows(pieces)))
    causes = [seen for seen in matches if seen.role is Role.CAUSE]
    # A secondary error outranks all but a cause on this very host, so that a survivor is never blamed.
    decisive = [seen for seen in matches if seen.role is Role.SECONDARY or seen.signature is _USER_EXCEPTION]
    decisive.sort(key=lambda seen: seen.position)
    best = next(iter(causes + decisive + matches), None)
    if best is None or best.signature in (_USER_EXCEPTION, _RUNTIME_EXCEPTION) or best.signature.like_a_typo:
        return None
    return _diagnosis([best])


def diagnose(log: Iterable[Window]) -> list[Diagnosis]:
    """One diagnosis for each cause that the log shows, the first cause first."""
    by_cause: dict[Cause, list[_Match]] = {}
    for seen in _ranked(_find_matches(log)):
        by_cause.setdefault(seen.signature.cause, []).append(seen)
    if len(by_cause) > 1:
        by_cause.pop(Cause.UNKNOWN, None)
    return [_diagnosis(matches) for matches in by_cause.values()]


def _ranked(matches: list[_Match]) -> list[_Match]:
    first_secondary: dict[str, Position] = {}
    in_order = sorted(matches, key=lambda seen: seen.position)
    for seen in in_order:
        if seen.role is Role.SECONDARY:
            first_secondary.setdefault(seen.stream, seen.position)
        elif seen.role is Role.DEATH:
            # Ray's own lines don't say which worker died, so after a secondary error they may mean a survivor.
            unattributed = seen.signature.seen_by_peer or not seen.stream
            if seen.stream in first_secondary or (unattributed and first_secondary):
                seen.role = Role.AFTERMATH
        elif seen.signature is _USER_EXCEPTION and seen.stream and seen.stream in first_secondary:
            seen.role = Role.AFTERMATH
    last_symptom = {seen.stream: seen.position for seen in in_order if _is_independent_symptom(seen)}
    for seen in in_order:
        # A process that went on to another failure had only logged this exception.
        if seen.signature is _USER_EXCEPTION and last_symptom.get(seen.stream, seen.position) > seen.position:
            seen.role = Role.AFTERMATH
    # The sort is stable, so on one line the order of the tables decides.
    return sorted(matches, key=lambda seen: (_LOG_ORDER[seen.role], seen.position))


def _is_independent_symptom(seen: _Match) -> bool:
    """One that an exception on another host would not bring about."""
    signature = seen.signature
    if signature is _USER_EXCEPTION or seen.role is not Role.SYMPTOM:
        return False
    return signature.cause is Cause.HOST_LOST or not signature.seen_by_peer


def _diagnosis(matches: list[_Match]) -> Diagnosis:
    best = matches[0]
    signature = best.signature
    hosts: set[int] = set()
    for seen in matches:
        if seen.signature is _OWN_REPORTS.get(signature.cause):
            hosts.update(_hosts(_REPORTED_HOSTS, seen.evidence))
        elif seen.role is best.role and _is_at_fault(seen):
            hosts.update(_hosts(_PREFIXED_HOSTS, seen.stream))
    return Diagnosis(
        signature.cause,
        signature.summary,
        respelled(signature.fix or FIXES[signature.cause]),
        hosts=sorted(hosts),
        evidence=best.evidence,
        alternatives=list(signature.alternatives),
    )


def _is_at_fault(seen: _Match) -> bool:
    demoted = seen.role is not seen.signature.role
    return not (seen.signature.seen_by_peer or demoted)


def _hosts(pattern: re.Pattern[str], text: str) -> Iterator[int]:
    named = pattern.search(text)
    for first, last in _RANGE.findall(named[1] if named else ""):
        yield from range(int(first), min(int(last or first) + 1, int(first) + MAX_STREAMS))


@cache
def _phrases() -> tuple[dict[Phrase, Signature], PhraseIndex]:
    signatures = {
        Phrase(text): signature
        for signature in (*_OWN_REPORTS.values(), *SIGNATURES)
        for phrase in signature.phrases
        for text in expand(phrase)
    }
    return signatures, PhraseIndex(signatures)


def _find_matches(log: Iterable[Window]) -> list[_Match]:
    signatures, index = _phrases()
    found: dict[Signature, dict[str, _Match]] = {
        signature: {} for signature in (*signatures.values(), _USER_EXCEPTION, _RUNTIME_EXCEPTION)
    }
    for count, window in enumerate(log):
        text = "".join(window)
        candidates = index.candidates(squeeze(without_prefixes(text)))
        if not candidates and not any(mark in text for mark in ("Error", "Exception", "Traceback", 'File "')):
            continue
        phrases = {phrase: signature for phrase, signature in signatures.items() if phrase in candidates}
        logs, own_lines = split_by_process(window)
        for stream in logs:
            for signature, first, last, offset in _matches(stream, phrases):
                position = (count, stream.lines[first].number)
                earlier = found[signature].get(stream.name)
                is_news = position < earlier.position if earlier else len(found[signature]) < MAX_STREAMS
                if is_news and position[1] in own_lines:
                    evidence = stream.quote(first, last, offset)
                    found[signature][stream.name] = _Match(signature, stream.name, position, evidence, signature.role)
    return [seen for by_voice in found.values() for seen in by_voice.values()]


def _matches(stream: ProcessLog, phrases: dict[Phrase, Signature]) -> Iterator[tuple[Signature, int, int, int]]:
    explained: set[int] = set()
    for phrase, signature in phrases.items():
        for first, last, offset in stream.find(phrase):
            explained.update(range(first, last + 1))
            yield signature, first, last, offset
    for raised in stream.tracebacks:
        if raised.exceptions and not raised.survived and explained.isdisjoint(line for _, line in raised.exceptions):
            last = raised.exceptions[-1][1]
            first = raised.last_frame if raised.last_frame is not None and raised.last_frame < last else last
            yield _USER_EXCEPTION if _is_the_users(stream, raised) else _RUNTIME_EXCEPTION, first, last, 0


def _is_the_users(stream: ProcessLog, raised: Traceback) -> bool:
    return not any(
        _NOT_THE_USERS_TYPE.search(name) or _NOT_THE_USERS_MESSAGE.search(stream.lines[line].text)
        for name, line in raised.exceptions
    )
