"""A fresh pod: hosts with a real sshd, an address, processes and folders of their own, and only a bare Python."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from tests.pod.commands import REPOSITORY
from tests.speed import FOR_SPEED, STARTUP
from tests.standins import metadata
from tests.standins.network import linked_namespaces
from tests.standins.wheelhouse import SITE_PACKAGES, build_python_download, build_wheelhouse
from tests.waiting import wait_until
from tpu_ray.cluster.local.registry import CONFINED_TO_LOOPBACK
from tpu_ray.emulator.hardware import install_chips
from tpu_ray.slices.inventory import EMULATED_LABEL

HOME = "/home/tpu"
_UID = 4242
_SSHD = shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")

# What the hosts may see is put aside below /run first, since it may lie in a folder that is about to be covered.
_BOOT = """
cd /
mount -t tmpfs -o mode=755 none /run
mkdir /run/sshd /run/vm /run/index /run/packages /run/python
mount --bind -o ro "$VM" /run/vm
mount --bind -o ro "$INDEX" /run/index
mount --bind -o ro "$PACKAGES" /run/packages
mount --bind -o ro "$PYTHON" /run/python
for folder in "$REPOSITORY" "$HOME" /home /tmp /dev/shm; do
  [ -d "$folder" ] && mount -t tmpfs -o mode=755 none "$folder"
done
chmod 1777 /tmp /dev/shm
mkdir -p "$PYTHON"
mount --bind -o ro /run/python "$PYTHON"
mount --bind /run/vm/passwd /etc/passwd
mount --bind /run/vm/hosts /etc/hosts
cp -a /run/vm/home /home/tpu
chown -R tpu /home/tpu
hostname "$NAME"
env -i "$SSHD" -D -e -f /run/vm/sshd_config &
cat
exit
"""
_SSHD_CONFIG = """
HostKey /run/vm/key
PidFile none
UsePAM no
PasswordAuthentication no
PermitUserEnvironment yes
Subsystem sftp internal-sftp
"""


class Vms:
    def __init__(self, folder, laptop, hosts):
        self.folder, self.laptop, self.hosts = folder, laptop, hosts
        self.names = [f"vm{index}" for index in range(len(hosts))]
        self.env = {**os.environ, "PATH": f"{folder / 'bin'}:{os.environ['PATH']}"}

    def form_slices(self, shape, names):
        """Has metadata divide the hosts among these slices. As on GCE, nothing else tells a host who it is."""
        addresses = [host.address for host in self.hosts]
        for rank, vm in enumerate(self.names):
            index, worker_id = divmod(rank, shape.hosts)
            peers = addresses[index * shape.hosts :][: shape.hosts]
            multislice = (index, len(names), addresses[0]) if len(names) > 1 else None
            values = metadata.gce_values(shape, worker_id, peers, True, names[index], multislice)
            draft = self.folder / "metadata.draft"
            draft.write_text(json.dumps(values))
            draft.replace(self.folder / f"{vm}.json")

    def on_laptop(self, *command, stdin="", env=None):
        pipe = subprocess.PIPE
        options = {"input": stdin, "stdout": pipe, "stderr": subprocess.STDOUT, "text": True, "timeout": 300}
        return subprocess.run(self.laptop.command(*command), cwd=self.folder, env=self.env | (env or {}), **options)

    def ssh(self, name, command):
        done = self.on_laptop("ssh", name, command)
        assert done.returncode == 0, done.stdout
        return done.stdout.strip()

    def on_all(self, command):
        return [self.ssh(name, command) for name in self.names]

    @contextmanager
    def session(self, name, command):
        """A command that runs until its input closes."""
        pipe, ssh = subprocess.PIPE, self.laptop.command("ssh", name, command)
        with subprocess.Popen(ssh, env=self.env, stdin=pipe, stdout=pipe, text=True) as process:
            yield process


def _write(path, text, mode=0o644):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(mode)


def _make_image(vm, key, shape, worker_id, names):
    variables = {
        **{name: value for name, value in CONFINED_TO_LOOPBACK.items() if "CLUSTER" not in name},
        "GCE_METADATA_IP": "127.0.0.1",
        "TPU_RAY_HOST_ROOT": f"{HOME}/hardware",
        "RAY_OVERRIDE_RESOURCES": json.dumps({"TPU": shape.chips_per_host, "CPU": 1, "object_store_memory": 2**28}),
        "RAY_OVERRIDE_LABELS": json.dumps({EMULATED_LABEL: "true"}),
        "RAY_enable_worker_prestart": "false",
        "RAY_prestart_worker_first_driver": "false",
        **FOR_SPEED,
        "PYTHONPATH": "/run/vm/startup",
        "PATH": "/run/vm/bin:/usr/bin:/bin",
        "PIP_CONFIG_FILE": os.devnull,
        "PIP_NO_INDEX": "1",
        "PIP_FIND_LINKS": "/run/index/wheels",
        "UV_CONFIG_FILE": "/run/vm/uv.toml",
        "UV_PYTHON_DOWNLOADS_JSON_URL": "/run/index/pythons.json",
        # As on Google's images, worker 0 has to download its Python. The others have one that fits.
        "UV_PYTHON_PREFERENCE": "managed" if worker_id else "only-managed",
    }
    install_chips(vm / "home/hardware", shape)
    _write(vm / "home/.ssh/environment", "".join(f"{name}={value}\n" for name, value in variables.items()))
    _write(vm / "home/.ssh/authorized_keys", key.with_suffix(".pub").read_text())
    _write(vm / "home/.ssh/id_ed25519", key.read_text(), 0o600)
    _write(vm / "home/.ssh/known_hosts", key.with_name("known_hosts").read_text())
    # Without this file, Ray asks the cloud's metadata address where it is running.
    _write(vm / "home/ray_bootstrap_config.yaml", "{}")
    _write(vm / "uv.toml", 'no-index = true\nfind-links = ["/run/index/wheels"]\n')
    _write(vm / "key", key.read_text(), 0o600)
    _write(vm / "sshd_config", _SSHD_CONFIG)
    _write(vm / "passwd", f"{Path('/etc/passwd').read_text()}tpu:*:{_UID}:{_UID}::{HOME}:/bin/bash\n")
    # Each host has a stand-in for the metadata server on its own loopback.
    loopback = "127.0.0.1 localhost metadata.google.internal\n"
    _write(vm / "hosts", loopback + "".join(f"{address} {name}\n" for name, address in names.items()))
    shutil.copytree(STARTUP, vm / "startup")
    (vm / "bin").mkdir()
    (vm / "bin/python3").symlink_to(os.path.realpath(sys.executable))


def _set_up_ssh(folder, names):
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / "key"], check=True)
    _write(folder / "known_hosts", f"* {(folder / 'key.pub').read_text()}")
    aliases = "".join(f"Host {name}\nHostName {address}\n" for name, address in names.items())
    common = f'User tpu\nIdentityFile "{folder}/key"\nUserKnownHostsFile "{folder}/known_hosts"\nIdentityAgent none\n'
    common += "KexAlgorithms curve25519-sha256\n"  # The default is most of what a login costs.
    _write(folder / "ssh_config", f"{aliases}Host *\n{common}")
    # ssh finds its settings through the password file, not through HOME.
    for program in ("ssh", "scp"):
        real = shlex.join([shutil.which(program), "-F", str(folder / "ssh_config")])
        # Real hosts have cores of their own. These start Ray in turn, since a raylet waits only 15 s for its agents.
        in_turn = f'case "$*" in *" join") exec flock {shlex.quote(str(folder / "join.lock"))} {real} "$@"; esac'
        _write(folder / "bin" / program, f'#!/bin/sh\n{in_turn}\nexec {real} "$@"\n', 0o755)


@contextmanager
def fresh_pod(folder, shape):
    """Skips the test, saying why, where the hosts can't be made."""
    if os.geteuid():
        pytest.skip("hosts with namespaces and an sshd of their own need root")
    if not (_SSHD and shutil.which("ssh")):
        pytest.skip("the hosts need openssh-server and openssh-client")
    with linked_namespaces(shape.hosts + 1) as (*hosts, laptop), ExitStack() as running:
        vms = Vms(folder, laptop, hosts)
        names = {name: host.address for name, host in zip(vms.names, hosts, strict=True)}
        build_wheelhouse(folder / "index", "/run/index", "/run/packages")
        build_python_download(folder / "index", "/run/index")
        _set_up_ssh(folder, names)
        vms.form_slices(shape, ["my-pod"])
        places = {"INDEX": folder / "index", "PACKAGES": SITE_PACKAGES, "PYTHON": os.path.realpath(sys.base_prefix)}
        for worker_id, (name, host) in enumerate(zip(vms.names, hosts, strict=True)):
            _make_image(folder / name, folder / "key", shape, worker_id, names)
            serve = host.command(sys.executable, "-I", metadata.__file__, folder / f"{name}.json")
            server = running.enter_context(subprocess.Popen(serve, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
            assert server.stdout.readline() == b"listening\n"
            own = {**os.environ, **places, "REPOSITORY": REPOSITORY, "SSHD": _SSHD, "VM": folder / name, "NAME": name}
            # All of a host's processes end when its first one's input closes.
            boot = host.command("unshare", "--mount", "--uts", "--pid", "--fork", "--mount-proc", "sh", "-ec", _BOOT)
            log = folder / f"{name}.log"
            with log.open("w") as stream:
                vm = running.enter_context(subprocess.Popen(boot, env=own, stdin=subprocess.PIPE, stderr=stream))
            wait_until(lambda vm=vm, log=log: vm.poll() is not None or "listening" in log.read_text(), what="sshd")
            assert vm.poll() is None, log.read_text()
        yield vms
