"""Matches text against the known errors, and decides which match is the first cause."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache

from tpu_ray.core.errors import Cause, Diagnosis
from tpu_ray.core.settings import respelled
from tpu_ray.core.tracebacks import is_the_users_file
from tpu_ray.diagnosis.exceptions import Raise, judge
from tpu_ray.diagnosis.known_errors import SIGNATURES
from tpu_ray.diagnosis.known_errors.fixes import FIXES
from tpu_ray.diagnosis.known_errors.signature import Role, Signature
from tpu_ray.diagnosis.logs.phrases import Phrase, PhraseIndex, expand, squeeze
from tpu_ray.diagnosis.logs.streams import ProcessLog, Traceback, split_by_process, without_prefixes
from tpu_ray.diagnosis.logs.windows import CHUNK_BYTES, Window, windows

MAX_STREAMS = 4096
"""Per signature. More than any slice has hosts; it bounds memory where every line has a new prefix."""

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

_PREFIXED_HOSTS = re.compile(r"\[hosts? ([\d, -]+)")
_REPORTED_HOSTS = re.compile(rf"(?:{'|'.join(Cause)}) on hosts? ([\d, -]+)")
_RANGE = re.compile(r"(\d{1,5})(?:-(\d{1,5}))?")

# A crash that comes this soon after an error only ends the process.
_LINES_TO_CRASH = 30
_MESSAGE_LINES_SHOWN = 3

Position = tuple[int, int]


@dataclass
class _Match:
    """Where one stream first showed one signature."""

    signature: Signature
    stream: str
    position: Position
    evidence: str
    role: Role
    message: str

    @property
    def is_exception(self) -> bool:
        """One that matches no known error."""
        return not self.signature.phrases

    @property
    def is_in_code(self) -> bool:
        return self.is_exception and self.signature.role in (Role.SYMPTOM, Role.HINT)


def recognise(text: str) -> Diagnosis | None:
    """The best match for one host's traceback or last output. None for an ordinary exception, or for no match."""
    matches = _matches_in(text)
    causes = [seen for seen in matches if seen.role is Role.CAUSE]
    # A secondary error outranks all but a cause on this very host, so that a survivor is never blamed.
    decisive = [seen for seen in matches if seen.role is Role.SECONDARY or seen.is_in_code]
    decisive.sort(key=lambda seen: seen.position)
    best = next(iter(causes + decisive + matches), None)
    if best is None or best.is_exception or best.signature.like_a_typo or best.role is Role.HARMLESS:
        return None
    return _diagnosis([best])


def judge_exception(traceback: str) -> Diagnosis | None:
    """For one that `recognise` does not know."""
    seen = next((seen for seen in _matches_in(traceback) if seen.is_exception), None)
    return None if seen is None or seen.signature.like_a_typo else _diagnosis([seen])


def diagnose(log: Iterable[tuple[str, Window]]) -> list[Diagnosis]:
    """One diagnosis for each cause that the log shows, the first cause first. Each window has its file's prefix."""
    by_cause: dict[Cause, list[_Match]] = {}
    for seen in _ranked(_find_matches(log)):
        if seen.signature.cause is not Cause.UNKNOWN or not by_cause.keys() - {Cause.UNKNOWN}:
            by_cause.setdefault(seen.signature.cause, []).append(seen)
    return [_diagnosis(matches) for matches in by_cause.values()]


def _matches_in(text: str) -> list[_Match]:
    pieces = (text[start : start + CHUNK_BYTES] for start in range(0, len(text), CHUNK_BYTES))
    return _ranked(_find_matches(("", window) for window in windows(pieces)))


def _ranked(matches: list[_Match]) -> list[_Match]:
    first_secondary: dict[str, Position] = {}
    last_error: dict[str, Position] = {}
    in_order = sorted(matches, key=lambda seen: seen.position)
    for seen in in_order:
        if seen.role is Role.SECONDARY:
            first_secondary.setdefault(seen.stream, seen.position)
        elif seen.role is Role.DEATH:
            # Ray's own lines don't say which worker died, so after a secondary error they may mean a survivor.
            unattributed = seen.signature.seen_by_peer or not seen.stream
            window, line = last_error.get(seen.stream, (-1, 0))
            follows_error = seen.position <= (window, line + _LINES_TO_CRASH)
            is_generic = seen.signature.cause is Cause.HOST_CRASHED and follows_error
            if is_generic or seen.stream in first_secondary or (unattributed and first_secondary):
                seen.role = Role.AFTERMATH
        elif seen.is_in_code and seen.stream and seen.stream in first_secondary:
            seen.role = Role.AFTERMATH
        elif seen.role in (Role.HINT, Role.AFTERMATH) and seen.signature.cause is not Cause.DIVERGED:
            last_error[seen.stream] = seen.position
    last_symptom = {seen.stream: seen.position for seen in in_order if _is_independent_symptom(seen)}
    for seen in in_order:
        # A process that went on to another failure had only logged this exception.
        if seen.is_in_code and last_symptom.get(seen.stream, seen.position) > seen.position:
            seen.role = Role.AFTERMATH
    # The sort is stable, so on one line the order of the tables decides.
    return sorted(matches, key=lambda seen: (seen.role.value, _is_vague(seen), seen.position))


def _is_vague(seen: _Match) -> bool:
    """Such an exception says less than any known error of its role."""
    return seen.is_exception and seen.signature.cause is Cause.UNKNOWN


def _is_independent_symptom(seen: _Match) -> bool:
    """One that an exception on another host would not bring about."""
    signature = seen.signature
    if seen.is_exception or seen.role is not Role.SYMPTOM:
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
    fix = signature.fix(best.message) if callable(signature.fix) else signature.fix
    return Diagnosis(
        signature.cause,
        signature.summary,
        respelled(fix or FIXES[signature.cause]),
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


def _find_matches(log: Iterable[tuple[str, Window]]) -> list[_Match]:
    signatures, index = _phrases()
    # Exceptions that match no phrase are told apart by their cause and role alone.
    found: dict[object, dict[str, _Match]] = {signature: {} for signature in signatures.values()}
    for count, (file, window) in enumerate(log):
        text = "".join(window)
        candidates = index.candidates(squeeze(without_prefixes(text)))
        if not candidates and not any(mark in text for mark in ("Error", "Exception", "Traceback", 'File "')):
            continue
        phrases = {phrase: signature for phrase, signature in signatures.items() if phrase in candidates}
        logs, own_lines = split_by_process(window, file)
        for stream in logs:
            for signature, first, last, offset in _matches(stream, phrases):
                position = (count, stream.lines[first].number)
                alike = found.setdefault(signature if signature.phrases else (signature.cause, signature.role), {})
                earlier = alike.get(stream.name)
                is_news = position < earlier.position if earlier else len(alike) < MAX_STREAMS
                if is_news and position[1] in own_lines:
                    evidence, message = _evidence(stream, first, last, offset), stream.message(first)
                    alike[stream.name] = _Match(signature, stream.name, position, evidence, signature.role, message)
    return [seen for by_stream in found.values() for seen in by_stream.values()]


def _matches(stream: ProcessLog, phrases: dict[Phrase, Signature]) -> Iterator[tuple[Signature, int, int, int]]:
    found = [(signature, *place) for phrase, signature in phrases.items() for place in stream.find(phrase)]
    raised_at = {own.line for raised in stream.tracebacks for own in raised.exceptions}
    found = [match for match in found if not (match[0].only_if_fatal and match[1] in raised_at)]
    harmless = {
        line
        for signature, first, _, _ in found
        if signature.role is Role.HARMLESS and not signature.quotes_nothing
        for line in range(first, min(first + _MESSAGE_LINES_SHOWN, stream.message_end(first)))
    }
    yield from (match for match in found if match[0].role is Role.HARMLESS or match[1] not in harmless)
    explained = harmless.union(*(range(first, last + 1) for _, first, last, _ in found))
    for raised in stream.tracebacks:
        if raised.exceptions and not raised.survived and explained.isdisjoint(own.line for own in raised.exceptions):
            chain = []
            for own in raised.exceptions:
                text = stream.message(own.line)
                text = text[max(0, text.find(own.type)) :]
                chain.append(Raise(own.type, text, own.frame and own.frame.file, own.was_handled))
            yield judge(chain), raised.exceptions[-1].line, raised.exceptions[-1].line, 0


def _evidence(stream: ProcessLog, first: int, last: int, offset: int) -> str:
    """For an exception, it has the user's own line, and the first lines of the message."""
    raised = _traceback_at(stream, first, last)
    if raised is None:
        return stream.quote(first, last, offset)
    frames = [frame for frame in raised.frames if frame.line < first]
    shown = []
    for frame in [own for own in frames if is_the_users_file(own.file)][-1:] or frames[-1:]:
        source = f"{stream.lines[frame.line].prefix}  {frame.source}" if frame.source else ""
        shown += [stream.quote(frame.line, frame.line), *[source] * (0 < len(source) < 200)]
    end = max(last, min(first + _MESSAGE_LINES_SHOWN, stream.message_end(first)) - 1)
    return "\n".join([*shown, stream.quote(first, end, offset)])


def _traceback_at(stream: ProcessLog, first: int, last: int) -> Traceback | None:
    return next((own for own in stream.tracebacks for raised in own.exceptions if first <= raised.line <= last), None)
