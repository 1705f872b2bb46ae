"""The errors that TPU jobs print, as phrases. Harmless noise needs no entry: it matches none of them.

Start at `signature.py`, which says what an entry holds.
"""

from tpu_ray.diagnosis.known_errors import cluster, installation, memory, programs, running, secondary_errors, starting

SIGNATURES = (
    *starting.SIGNATURES,
    *memory.SIGNATURES,
    *programs.SIGNATURES,
    *installation.SIGNATURES,
    *running.SIGNATURES,
    *cluster.SIGNATURES,
    *secondary_errors.SIGNATURES,
)
