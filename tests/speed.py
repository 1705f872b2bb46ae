"""Variables that only save CPU time. A test in pod/test_emulator.py runs the main job with none of them."""

from pathlib import Path

STARTUP = Path(__file__).parent / "startup"

NO_METRICS = {"RAY_enable_metrics_collection": "0", "REPORTER_UPDATE_INTERVAL_MS": "600000"}
_LESS_POLLING = {
    "RAY_LOG_MONITOR_MAX_OPEN_FILES": "60",
    "RAY_LOG_MONITOR_MANY_FILES_THRESHOLD": "0",
    "LOG_NAME_UPDATE_INTERVAL_S": "2",
    "RAY_memory_monitor_refresh_ms": "2000",
    "RAY_local_fs_monitor_interval_ms": "5000",
    "RAY_kill_idle_workers_interval_ms": "2000",
    "RAY_event_stats": "0",
    "RAY_raylet_check_gc_period_milliseconds": "5000",
    "RAY_object_manager_timer_freq_ms": "1000",
    "RAY_io_context_monitor_probe_interval_ms": "60000",
    "RAY_io_context_event_loop_lag_collection_interval_ms": "-1",
    "EVENT_AGENT_REPORT_INTERVAL_SECONDS": "5",
}
FOR_SPEED = {
    **NO_METRICS,
    **_LESS_POLLING,
    "PYTHONPATH": str(STARTUP),
    "OPENBLAS_NUM_THREADS": "1",
    # PyTorch's threads would spin while they wait for a core.
    "OMP_WAIT_POLICY": "PASSIVE",
    # Tests compile much and run little. The CPU's compiler gets seven times quicker, and its programs half as fast.
    "XLA_FLAGS": "--xla_backend_optimization_level=0 --xla_cpu_use_fusion_emitters=false "
    "--xla_cpu_parallel_codegen_split_count=1",
}
