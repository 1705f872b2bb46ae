"""Hosts in network namespaces of their own, wired to each other and to nothing else."""

import shutil
import subprocess
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import pytest

_BLOCKS = {
    # The host's answers from that port vanish, so callers time out, as behind a VPC firewall.
    "inbound": ("sport", "blackhole"),
    # The host's own calls to that port fail at once.
    "outbound": ("dport", "prohibit"),
}


@dataclass(frozen=True)
class Namespace:
    pid: int
    address: str

    def command(self, *arguments):
        """The command line that runs `arguments` on this host."""
        return ["nsenter", f"--net=/proc/{self.pid}/ns/net", "--", *map(str, arguments)]

    def ip(self, *lines):
        """Skips the test where the kernel can't do it."""
        done = subprocess.run(self.command("ip", "-batch", "-"), input="\n".join(lines), capture_output=True, text=True)
        if done.returncode:
            pytest.skip(f"this kernel refuses `ip {'; '.join(lines)}`: {done.stderr.strip()}")

    @contextmanager
    def blocked(self, port, direction="inbound", peer=None):
        """Blocks a TCP port, for all peers or for one."""
        selector, action = _BLOCKS[direction]
        rule = f"to {peer.address if peer else 'all'} ipproto 6 {selector} {port} {action}"
        self.ip(f"rule add {rule}")
        try:
            yield
        finally:
            self.ip(f"rule del {rule}")


@contextmanager
def _namespace(address):
    # The namespace has no name, and lasts as long as this process's input is open: nothing can be left behind.
    command = ["unshare", "--net", "sh", "-c", "echo ready; exec cat"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as keeper:
        if (line := keeper.stdout.readline()) != b"ready\n":
            pytest.skip(f"making a network namespace needs root: {line.decode().strip()}")
        yield Namespace(keeper.pid, address)


@contextmanager
def linked_namespaces(count=2):
    """A list of hosts on one subnet. Skips the test, saying why, where they can't be made."""
    if missing := [tool for tool in ("ip", "unshare", "nsenter") if not shutil.which(tool)]:
        pytest.skip(f"network namespaces need {', '.join(missing)}")
    with ExitStack() as stack:
        switch = stack.enter_context(_namespace(""))
        switch.ip("link add name switch type bridge", "link set switch up")
        hosts = [stack.enter_context(_namespace(f"10.77.0.{index + 1}")) for index in range(count)]
        for index, host in enumerate(hosts):
            switch.ip(
                f"link add name port{index} type veth peer name eth0 netns {host.pid}",
                f"link set port{index} master switch up",
            )
            host.ip(f"address add {host.address}/24 dev eth0", "link set eth0 up", "link set lo up")
        yield hosts
