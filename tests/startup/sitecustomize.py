"""Run by each Python that a test starts. The suite starts some thousand, and most of their time goes on imports."""

import atexit
import gc
import os
import sys

# Looking for garbage among a framework's modules, as they load and again at exit, is a third of that time.
gc.set_threshold(1_000_000)
atexit.register(gc.freeze)

# A node that has neither metrics nor a dashboard to serve runs its agent as Ray's minimal install does.
# Ray chooses that by what the node's process can import, and then gives the agent `--minimal`.
command = " ".join(sys.orig_argv)
has_metrics = os.environ.get("RAY_enable_metrics_collection") != "0"  # noqa: SIM112
has_dashboard = '"include_dashboard": true' in command
if ("node_main" in command and not has_metrics and not has_dashboard) or "--minimal" in sys.orig_argv:
    sys.modules.update(dict.fromkeys(["aiohttp", "grpc", "opencensus", "opentelemetry", "pydantic"]))
