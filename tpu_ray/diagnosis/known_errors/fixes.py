"""The usual fix for each cause. Settings have the library's names, for `respelled` to change."""

from tpu_ray.core.errors import Cause

_DOCTOR = "`tpu-ray doctor --slice S`"
_EXEC = "`tpu-ray exec --slice S script.py`"
_RESUME = "go on from the last checkpoint, with `resume=True` and the same `checkpoint_dir`"
FIT_COMMAND = "`python -m pipelines.run +slice=S pipeline=fit`"
OTHER_RELEASE = (
    "Install releases of the same age: upgrade the older of the package that asks for the name and the one that lacks "
    "it, or pin the release that the code was written for. `pip list` shows both. In your own code, use the new name."
)

FIXES = {
    Cause.HOST_MISSING: f"Run `tpu-ray status` to see which host is absent. Start the job on all hosts with {_EXEC}.",
    Cause.SLICE_BUSY: "Run `tpu-ray status` to see who holds the slice. Wait for that job, or ask its owner to end it.",
    Cause.NO_CAPACITY: (
        "Try another zone or type, or queue for it with `gcloud compute tpus queued-resources create`. "
        "If you have a reservation, check its name and zone."
    ),
    Cause.NO_TPU_DRIVER: (
        "Run `ls /dev/accel* /dev/vfio/` on the host. If no chip is listed, recreate the VM with the runtime version "
        "for its TPU generation. A container needs the devices passed in; on GKE, request google.com/tpu."
    ),
    Cause.DEVICE_BUSY: (
        f"Run {_DOCTOR}, or `sudo lsof -w /dev/accel* /dev/vfio/*` on the host, to see who holds the chips. "
        "End that process if it is yours, else ask its owner. Your own driver or notebook may be the one."
    ),
    Cause.VERSION_MISMATCH: (
        f"Run {_DOCTOR} to compare versions. Install a matched set on every host: `pip install -U 'jax[tpu]'`, or "
        "`pip install torch==X 'torch_xla[tpu]==X'`. Keep the two in separate environments, chosen by `python=`."
    ),
    Cause.BAD_ENVIRONMENT: (
        f"Run {_DOCTOR} to see each host's variables. Unset the one that is wrong, or set it with `env=`."
    ),
    Cause.NETWORK_BLOCKED: (
        f"Run {_DOCTOR} to find the blocked pair and port, and allow it in the firewall. "
        "Start containers with `docker run --net=host`."
    ),
    Cause.TOPOLOGY_UNAVAILABLE: (
        f"Start the program on every host at once: {_EXEC}. If it still fails, run {_DOCTOR} to check the VM image, "
        "the device files and libtpu's version."
    ),
    Cause.CPU_FALLBACK: (
        f"Run {_DOCTOR}. To see the real error, set `JAX_PLATFORMS=tpu,cpu` or `PJRT_DEVICE=TPU`. "
        "If libtpu is missing, `pip install 'jax[tpu]'` or `pip install 'torch_xla[tpu]'`."
    ),
    Cause.HOSTS_INDEPENDENT: (
        "Call `jax.distributed.initialize()`, `xr.use_spmd()` or `torch_xla.launch` before anything uses a device, "
        f"give every host the same seed, and start the job with {_EXEC}."
    ),
    Cause.PROGRAM_MISMATCH: (
        "Make every host run the same programs on the same shapes in the same order: look for device work under "
        f"`if process_index == 0`, an uneven last batch, or iteration over a set. {_EXEC} gives all the same code."
    ),
    Cause.HOST_STALLED: (
        f"Run it with {_EXEC} to get every host's stack. If the host was only slow, raise the timeout `stall_s`."
    ),
    Cause.HOST_CRASHED: (
        "Read that host's last output and /tmp/tpu_logs, and run `sudo dmesg -T | tail -50` there. "
        f"Then run {_DOCTOR}, and {_RESUME}."
    ),
    Cause.HOST_LOST: f"Run `tpu-ray status` to see which host is gone. Once the slice is whole, {_RESUME}.",
    Cause.PREEMPTED: f"Recreate the slice or wait for it to return (`tpu-ray status`), then {_RESUME}.",
    Cause.USER_ERROR: "Correct the code or the input at the last `File` of the traceback that is yours.",
    Cause.UNSUPPORTED_CALL: (
        "Replace the call that the traceback points to. `pip show jax torch_xla` gives the version to look it up in."
    ),
    Cause.HBM_EXHAUSTED: (
        f"Lower `batch_size` or set `sharding=fsdp`. {FIT_COMMAND} "
        "says whether a setting fits, and `tpu-ray memory --slice S` shows what is in use."
    ),
    Cause.HOST_MEMORY_EXHAUSTED: (
        "Watch `free -h` on the host. Use fewer loader workers, stream the data, load weights shard by shard, "
        "or raise the container's memory limit."
    ),
    Cause.STORAGE_NOT_SHARED: "Set `checkpoint_dir` to a folder that every host sees, such as `gs://BUCKET/run`.",
    Cause.STORAGE_ERROR: (
        "Check the disk or mount that the error names: `df -h` shows whether it is full, and `sudo dmesg -T` whether "
        "it is failing."
    ),
    Cause.DIVERGED: (
        "Check the data, and go on from the last checkpoint with a lower learning rate: give `resume=True`, "
        "the new rate, and its name in `resume_allow`."
    ),
    Cause.DATA_MISMATCH: "Make `batch` depend on `rows` alone. If the loader has a position, use `batch_iterator`.",
    Cause.HARDWARE_FAULT: (
        f"Run {_DOCTOR}. If the same host fails again, recreate the slice and report it to Google Cloud with "
        f"/tmp/tpu_logs. Then {_RESUME}."
    ),
    Cause.PEER_FAILED: (
        "Look for the host that failed first: `tpu-ray explain host-*.log`. `tpu-ray status` shows whether one is gone."
    ),
    Cause.UNKNOWN: (
        "Pass the whole log of every host, with /tmp/tpu_logs: `tpu-ray explain host-*.log /tmp/tpu_logs`. "
        f"{_DOCTOR} checks the slice itself."
    ),
}
