"""What every other package builds on: errors, messages, deadlines, redaction, text and files. It imports no Ray.

The names here are those that `pipelines` uses.
"""

from tpu_ray.core.errors import Cause, Diagnosis, InputError, Severity, newer_format
from tpu_ray.core.redaction import (
    MASK,
    redact,
    redact_tree,
    remember_all,
    secrets_in_config,
)
from tpu_ray.core.settings import OPTION_SPELLINGS, use_spellings
from tpu_ray.core.text import SCREEN_COLUMNS, clipped, columns, host_and_port, size, unicode_encoding
from tpu_ray.core.timeouts import Timeouts

__all__ = [
    "MASK",
    "OPTION_SPELLINGS",
    "SCREEN_COLUMNS",
    "Cause",
    "Diagnosis",
    "InputError",
    "Severity",
    "Timeouts",
    "clipped",
    "columns",
    "host_and_port",
    "newer_format",
    "redact",
    "redact_tree",
    "remember_all",
    "secrets_in_config",
    "size",
    "unicode_encoding",
    "use_spellings",
]
