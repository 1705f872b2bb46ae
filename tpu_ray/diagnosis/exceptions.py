"""What an exception says that matches no known error. The user's code is blamed only on evidence."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from tpu_ray.core.errors import Cause
from tpu_ray.core.redaction import redact
from tpu_ray.core.text import clipped
from tpu_ray.core.tracebacks import is_the_users_file, package_of
from tpu_ray.diagnosis.known_errors.fixes import OTHER_RELEASE
from tpu_ray.diagnosis.known_errors.signature import Role, Signature
from tpu_ray.diagnosis.storage import diagnose_storage_errors

_NOT_THE_USERS_TYPE = re.compile(r"KeyboardInterrupt|SystemExit|^ray\.(?!.*RayTaskError)|BrokenProcessPool|ChildFailed")
_FROM_A_RUNTIME = re.compile(
    r"\b(?:INTERNAL|UNKNOWN|UNAVAILABLE|DEADLINE_EXCEEDED|ABORTED|CANCELLED|DATA_LOSS|FAILED_PRECONDITION"
    r"|RESOURCE_EXHAUSTED)\b|\.(?:cc|cpp|h):\d"
)
# Libraries raise these when they are given something wrong.
_WRONG_INPUT = re.compile(
    r"(?:Type|Value|Key|Index|ZeroDivision|Overflow|Syntax|Indentation|Recursion|FileNotFound|FileExists|Directory"
    r"|Decode|Encode|Pickling|Validation|Usage|Flag\w*)Error|StopIteration"
    r"|^(?:jax\.errors\.(?!JaxRuntime)|flax\.errors\.|omegaconf\.|hydra\.|yaml\.)"
)
_WRONG_INPUT_WORDS = re.compile(
    r"AssertionError: \w|(?i:shapes? .*(?:cannot|invalid|mismatch)|size mismatch|must match the size)"
    r"|does not require grad|Expected .* but (?:got|found)|in loading state_dict|Array has been deleted"
    r"|An attempt has been made to start a new process|[Ii]ncompatible shapes|Can't pickle local object"
    r"|Default process group has not been initialized|is not a valid model identifier"
)
_OTHER_RELEASE = re.compile(
    r"unexpected keyword argument|cannot import name|module '[\w.]+' has no attribute|takes no keyword arguments"
    r"|missing \d+ required (?:positional|keyword-only)|was removed in|requires .{1,60}(?:>=|version)"
)
_STATUS = re.compile(r"\b(?:INVALID_ARGUMENT|UNIMPLEMENTED|NOT_FOUND|OUT_OF_RANGE):|(?:Xla|Jax)RuntimeError")
_LACKING = re.compile(
    r"NotImplementedError|UnimplementedError|UNIMPLEMENTED|(?:Xla|Jax)RuntimeError.*(?:nsupported|not supp)"
)
_NOT_HERE = re.compile(
    r"(?i)(?:not (?:yet |currently )?(?:supported|implemented)|unsupported|(?:does not|doesn't) support)"
    r".*\b(?:tpus?|xla|pallas|torchax)\b|\b(?:tpus?|xla|pallas|torchax)\b.* (?:does not|doesn't) (?:yet )?support"
    r"|Model architectures .* not supported|Error while lowering.* not supported"
)
_NOT_INSTALLED = re.compile(r"PackageNotFoundError|ImportError.*(?i:install|requires the|not found)", re.S)
_LIBRARY = (
    "jax|jaxlib|flax|optax|orbax|chex|torch|torch_xla|torchax|torchvision|tensorflow|keras|numpy|scipy|ray|vllm"
    "|tpu_inference|tpu_commons|transformers|accelerate|diffusers|peft|trl|huggingface_hub|pytorch_lightning"
)
# A folder that only bears a library's name, such as /home/ray, is no checkout of it.
_CHECKOUT = re.compile(
    rf"(?:^|/)(?:({_LIBRARY})/(?:(?:src/|python/)?\1|_src|_internal|_private)/"
    r"|(vllm|torchax|torch_xla|tpu_inference|tpu_commons)/(?!examples?/|tests?/|scripts/|benchmarks/|lib/)\w+/)"
)
_NAME_IS_GONE = re.compile(
    rf"(?:cannot import name '\w+' from|AttributeError: module) '(?:{_LIBRARY})['.]"
    rf"|No module named '(?:{_LIBRARY})\."
)
_NO_MODULE = re.compile(r"No module named '?([\w.]+)")
_MAX_MESSAGE = 200


class Raise(NamedTuple):
    """One exception of a chain."""

    type: str
    text: str
    """From its type to the end of its message."""
    file: str | None
    """Where it was raised, if the log says."""
    was_handled: bool = False
    """The next was raised while this one was being handled, and not because of it."""


def judge(chain: Sequence[Raise]) -> Signature:
    """The chain has the first cause first."""
    last = chain[-1]
    headline = last.text.splitlines()[0]
    said = clipped(redact(headline), _MAX_MESSAGE)
    package = _library_of(last.file or "")
    # Native code has no frames, so its errors seem to come from the line that called it.
    is_own = is_the_users_file(last.file) if last.file else last.type.endswith(("NameError", "AttributeError"))
    is_own = is_own and not package and not _STATUS.search(headline)
    if storage := diagnose_storage_errors([(own.text, own.was_handled) for own in chain], said):
        # A connection that breaks is as often the effect of something else.
        role, others = (Role.SYMPTOM, ()) if storage.permanent else (Role.AFTERMATH, (Cause.NETWORK_BLOCKED,))
        return _signature(Cause.STORAGE_ERROR, role, f"A read or a write failed: {said}", storage.fix, others)
    if any(_NOT_THE_USERS_TYPE.search(own.type) or _FROM_A_RUNTIME.search(own.text.splitlines()[0]) for own in chain):
        return _signature(Cause.UNKNOWN, Role.AFTERMATH, f"The job ended with an error that is not a known one: {said}")
    if _NAME_IS_GONE.search(last.text):
        summary = f"Code asks for a name that the installed release doesn't have: {said}"
        gone = _signature(Cause.VERSION_MISMATCH, Role.SYMPTOM, summary, OTHER_RELEASE, (Cause.USER_ERROR,))
        return replace(gone, like_a_typo=not package)
    if missing := _NO_MODULE.search(last.text):
        fix = f"Install what provides `{missing[1]}` on every host, or name it in the job's runtime_env."
        causes = (Cause.BAD_ENVIRONMENT, Cause.USER_ERROR)[
            :: 1 if package or re.fullmatch(_LIBRARY, missing[1]) else -1
        ]
        return _signature(causes[0], Role.SYMPTOM, f"A module is missing: {said}", fix, causes[1:])
    if package and _OTHER_RELEASE.search(last.text):
        summary = f"{package} was probably written for another release of what it calls: {said}"
        fix = f"Run `pip check`. Upgrade {package}, or install the release of that other package that it was made for."
        return _signature(Cause.VERSION_MISMATCH, Role.SYMPTOM, summary, fix, (Cause.USER_ERROR,))
    if not is_own and _NOT_INSTALLED.search(last.text):
        fix = "Install what the error names on every host, or name it in the job's runtime_env."
        return _signature(Cause.BAD_ENVIRONMENT, Role.SYMPTOM, f"A package is missing: {said}", fix)
    if not is_own and (_LACKING.search(headline) or _NOT_HERE.search(headline)):
        summary = f"{package or 'A library'} lacks what was asked of it: {said}"
        return _signature(
            Cause.UNSUPPORTED_CALL, Role.SYMPTOM, summary, None, (Cause.VERSION_MISMATCH, Cause.USER_ERROR)
        )
    is_wrong_input = _WRONG_INPUT.search(last.type) or _WRONG_INPUT_WORDS.search(last.text) or package == "tpu_ray"
    if is_wrong_input or is_own:
        given = package and f"Correct what your line in the traceback gives to `{package}`."
        return _signature(Cause.USER_ERROR, Role.SYMPTOM, f"The program raised {said}", given)
    summary = f"{package or 'The program'} raised an error that is not a known one: {said}"
    fix = "Check your last line in the traceback against that message. If it is right, run `pip check`."
    return _signature(Cause.UNKNOWN, Role.HINT, summary, fix, (Cause.USER_ERROR, Cause.VERSION_MISMATCH))


def _library_of(path: str) -> str | None:
    """Installed, or a well-known one that is run from its sources."""
    checkout = _CHECKOUT.search(path)
    return package_of(path) or (checkout and (checkout[1] or checkout[2]))


def _signature(
    cause: Cause, role: Role, summary: str, fix: str | None = None, alternatives: tuple[Cause, ...] = ()
) -> Signature:
    return Signature(cause, role, summary, [], fix, alternatives, seen_by_peer=cause is Cause.UNKNOWN)
