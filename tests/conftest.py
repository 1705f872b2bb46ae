import os
import signal

from hypothesis import settings

# Before any of these libraries is imported: by default each of them calls out.
os.environ.update(
    MLFLOW_DISABLE_TELEMETRY="true",
    RAY_USAGE_STATS_ENABLED="0",
    TPU_SKIP_MDS_QUERY="1",
    JAX_PLATFORMS="cpu",
)

# A suite started in the background ignores SIGINT, and so would the commands to which tests send Ctrl-C.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=60)
settings.load_profile("seeded")
