"""All that `pipelines` takes from the driver's side of the library. It is not public, and may change."""

from tpu_ray.assumptions.judgements import JUDGEMENTS
from tpu_ray.assumptions.seen import Seen
from tpu_ray.assumptions.trials import look_at_hosts, try_runtimes
from tpu_ray.assumptions.verdict import Verdict, judge
from tpu_ray.checkpoint.identity import Claim, examine, loop_settings, saved_settings, storable
from tpu_ray.checkpoint.reading import checkpoint_folder
from tpu_ray.checkpoint.sharing import hosts_see_drivers_folder, prove_shared
from tpu_ray.checkpoint.snapshots import describe_restore
from tpu_ray.checkpoint.store import CheckpointStore
from tpu_ray.cli.options import SliceOptions
from tpu_ray.cluster.connection import ray_kept_quiet
from tpu_ray.cluster.ray_internals import resource_of_this_node, serve_http_options, serve_only_listens_at
from tpu_ray.deploy.connect import cluster_for, find_cluster, joined
from tpu_ray.diagnosis.memory_report import memory_metrics, totals
from tpu_ray.fit.predict import predict
from tpu_ray.fit.search import largest_batch, smallest_slices
from tpu_ray.fit.spec import FitSpec
from tpu_ray.gang.controller import GangController
from tpu_ray.gang.device_checks import measure, parse_probe, prove_collective
from tpu_ray.gang.gang import Gang
from tpu_ray.gang.spec import GangSpec
from tpu_ray.host.probes.network import free_port
from tpu_ray.session import Session
from tpu_ray.slices.identity import is_loopback
from tpu_ray.slices.shape import SliceShape, resolve_slice
from tpu_ray.tracking.code import ShippedCode, git_tags
from tpu_ray.tracking.files import FORMAT_VERSION, check_version
from tpu_ray.tracking.memory_chart import draw_memory
from tpu_ray.tracking.mlflow.download import fetch_model, model_name
from tpu_ray.tracking.mlflow.uri import check_tracking_uri, resolve_tracking_uri, sqlite_file, uses_unity_catalog
from tpu_ray.tracking.outcome import INTERRUPTED, Outcome, caught, warnings_shown
from tpu_ray.tracking.ray_job import ray_job_warnings, records_folder
from tpu_ray.tracking.run_folder import RunFolder
from tpu_ray.tracking.terminal import Terminal
from tpu_ray.training.api import training_modules
from tpu_ray.training.controller import TrainContext, TrainController
from tpu_ray.training.evaluation import describe_evaluation
from tpu_ray.training.export_checks import broken_export
from tpu_ray.training.goodput import Goodput

__all__ = [
    "FORMAT_VERSION",
    "INTERRUPTED",
    "JUDGEMENTS",
    "CheckpointStore",
    "Claim",
    "FitSpec",
    "Gang",
    "GangController",
    "GangSpec",
    "Goodput",
    "Outcome",
    "RunFolder",
    "Seen",
    "Session",
    "ShippedCode",
    "SliceOptions",
    "SliceShape",
    "Terminal",
    "TrainContext",
    "TrainController",
    "Verdict",
    "broken_export",
    "caught",
    "check_tracking_uri",
    "check_version",
    "checkpoint_folder",
    "cluster_for",
    "describe_evaluation",
    "describe_restore",
    "draw_memory",
    "examine",
    "fetch_model",
    "find_cluster",
    "free_port",
    "git_tags",
    "hosts_see_drivers_folder",
    "is_loopback",
    "joined",
    "judge",
    "largest_batch",
    "look_at_hosts",
    "loop_settings",
    "measure",
    "memory_metrics",
    "model_name",
    "parse_probe",
    "predict",
    "prove_collective",
    "prove_shared",
    "ray_job_warnings",
    "ray_kept_quiet",
    "records_folder",
    "resolve_slice",
    "resolve_tracking_uri",
    "resource_of_this_node",
    "saved_settings",
    "serve_http_options",
    "serve_only_listens_at",
    "smallest_slices",
    "sqlite_file",
    "storable",
    "totals",
    "training_modules",
    "try_runtimes",
    "uses_unity_catalog",
    "warnings_shown",
]
