"""This host's chips, their device files, and who holds them."""

import errno
import os
import re
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from tpu_ray.core.redaction import MASK, is_secret_name, redact
from tpu_ray.core.text import plain
from tpu_ray.diagnosis.facts import Holder
from tpu_ray.slices.pci import DEVICE_IDS, google_functions, host_root, tpu_functions

_POLL_INTERVAL_S = 0.05
_MIN_OPEN_TIMEOUT_S = 0.5
_MAX_COMMAND = 160
_WORD = re.compile(r"[\w./-]+")
# A long run with several digits or capitals in it: a key, not a name.
_KEY_LIKE = re.compile(r"(?=(?:[a-z_+-]*[A-Z0-9]){4})[A-Za-z0-9_+-]{16,}")


def count_chips() -> int:
    functions = tpu_functions(host_root())
    return len(
        {address.rpartition(".")[0] if kind == DEVICE_IDS["tpu7x"] else address for address, kind in functions.items()}
    )


def pci_ids() -> list[str]:
    """Of all Google's devices, so that a chip whose id is new to us shows too."""
    return sorted(google_functions(host_root()).values())


def device_files() -> list[Path]:
    root = host_root()
    if accelerators := [path for path in root.glob("dev/accel*") if path.name.removeprefix("accel").isdigit()]:
        return sorted(accelerators)
    functions = tpu_functions(root)

    def is_tpu(group: str) -> bool:
        members = [path.name for path in root.glob(f"sys/kernel/iommu_groups/{group}/devices/*")]
        # A sandbox may hide the groups, and its chips still work.
        return any(member in functions for member in members) if members else bool(functions)

    return sorted(path for path in root.glob("dev/vfio/*") if path.name.isdigit() and is_tpu(path.name))


def chip_holders() -> list[Holder]:
    """Other users' processes and other PID namespaces are hidden, so finding none does not prove the chips free."""
    devices = {str(path.resolve()) for path in device_files()}
    if not devices:
        return []
    holders = []
    for pid in psutil.pids():
        if held := devices.intersection(_open_files(pid)):
            try:
                process = psutil.Process(pid)
                holders.append(Holder(pid, process.username(), safe_command(process.cmdline()), min(held)))
            except psutil.Error:
                continue  # It has just ended.
    return holders


def wait_for_release(timeout_s: float) -> list[Holder]:
    """Those who still hold the chips at the deadline. Call it only while none of our runtimes is starting."""
    deadline = time.monotonic() + timeout_s
    while True:
        # A killed process leaves /proc seconds before the kernel frees its VFIO groups.
        holders = chip_holders() or _hidden_holders(max(deadline - time.monotonic(), _MIN_OPEN_TIMEOUT_S))
        if not holders or time.monotonic() >= deadline:
            return holders
        time.sleep(_POLL_INTERVAL_S)


def safe_command(arguments: list[str]) -> str:
    """Another process's command line, short and without whatever looks like a secret."""
    shown = []
    secret_follows = False
    for argument in arguments:
        text = plain(redact(argument[: 8 * _MAX_COMMAND]))
        name = next((word for word in _WORD.finditer(text) if _names_a_secret(word[0])), None)
        is_bare_name = name is not None and name[0] == text
        if secret_follows:
            text = MASK
        elif name and not is_bare_name:
            # One argument may be a whole `-c` program, and where its secret ends is anyone's guess.
            text = f"{text[: name.end()]}={MASK}"
        shown.append(_KEY_LIKE.sub(MASK, text))
        secret_follows = is_bare_name
    command = " ".join(" ".join(shown).split())
    return command if len(command) <= _MAX_COMMAND else f"{command[:_MAX_COMMAND]}..."


def _names_a_secret(word: str) -> bool:
    if "/" in word or word.endswith(".py"):
        return False
    return is_secret_name(word.replace("-", "_")) or word.lower() in ("authorization", "bearer")


def _open_files(pid: int) -> list[str]:
    files = []
    with suppress(OSError), ExitStack() as undo:
        # Looked up once: a busy host has thousands of open sockets.
        folder = os.open(f"/proc/{pid}/fd", os.O_RDONLY)
        undo.callback(os.close, folder)
        for descriptor in os.listdir(folder):
            try:
                files.append(os.readlink(descriptor, dir_fd=folder))
            except OSError:
                continue
    return files


def _hidden_holders(timeout_s: float) -> list[Holder]:
    """Opens each VFIO group, which only one process can. The open may block, so a thread does it."""
    busy = [path for path in device_files() if path.parent.name == "vfio"]
    if not busy:
        return []
    gave_up = threading.Event()

    def cross_off_free_groups() -> None:
        for path in list(busy):
            if gave_up.is_set():  # By now a runtime may be opening these.
                return
            try:
                os.close(os.open(path, os.O_RDONLY))
            except OSError as error:
                if error.errno == errno.EBUSY:
                    continue
            busy.remove(path)

    thread = threading.Thread(target=cross_off_free_groups, name="tpu-ray-vfio", daemon=True)
    thread.start()
    thread.join(timeout_s)
    gave_up.set()
    return [Holder(None, "", "", str(path)) for path in busy[:1]]
