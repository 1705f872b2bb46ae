"""Where a run's records go, and what someone who starts it with `ray job submit` has to know."""

import os
from pathlib import Path

from tpu_ray.core.settings import setting

STOP_WAIT = "RAY_JOB_STOP_WAIT_TIME_S"
RECORDS_VARIABLE = "TPU_RAY_JOB_RECORDS"


def is_temporary(path: Path) -> bool:
    """Ray unpacks a job's working_dir into a cache, which it empties, and which goes with the cluster's session."""
    return "/runtime_resources/working_dir_files/" in os.path.abspath(path)


def records_folder() -> Path:
    """The current folder, unless that is Ray's to delete."""
    return Path(os.environ.get(RECORDS_VARIABLE) or Path.home() / "tpu-ray") if is_temporary(Path()) else Path()


def ray_job_warnings(run_folder: Path, store: Path | None, *, saves: bool) -> list[str]:
    warnings = [
        f"{what} {path} is inside the job's working_dir, which Ray deletes some time after the job. "
        f"Give {key} an absolute path, or leave it out."
        for what, path, key in (
            ("The run folder", run_folder, setting("the run folder")),
            ("The MLflow store", store, setting("the tracking URI")),
        )
        if path and is_temporary(path)
    ]
    # Ray's job supervisor reads it, so it is too late to set it here.
    if saves and "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ and STOP_WAIT not in os.environ:
        warnings.append(
            "`ray job stop` will kill this job after 3 s, which may cut its last save short. To allow more, submit "
            f"""with --runtime-env-json '{{"env_vars": {{"{STOP_WAIT}": "300"}}}}'."""
        )
    return warnings
