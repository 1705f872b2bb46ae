import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.standins.metadata import fake_metadata
from tpu_ray.emulator.hardware import install_chips
from tpu_ray.host.probes.preemption import maintenance_notice, preemption_notice
from tpu_ray.slices import identity, metadata, pci
from tpu_ray.slices.shape import resolve_slice

KEY = "instance/preempted"
hostnames = st.from_regex(r"[a-z0-9][a-z0-9.-]{0,20}", fullmatch=True)
hosts = st.lists(hostnames | st.ip_addresses().map(str), min_size=1, max_size=5)


@pytest.fixture
def server(monkeypatch):
    """Takes the real server's place too, so that even a broken gate could reach nothing else."""
    # A full garbage collection in a process that has run other tests can outlast the usual half second.
    monkeypatch.setattr("tpu_ray.host.probes.preemption.NOTICE_TIMEOUT_S", 30)
    with fake_metadata() as server:
        monkeypatch.setattr(metadata, "GCE_ADDRESS", server.address)
        monkeypatch.setenv("GCE_METADATA_IP", server.address)
        yield server


@pytest.mark.parametrize(
    ("real_chips", "emulated", "skip", "explicit", "asks"),
    [
        (True, False, False, False, True),
        (True, False, True, False, False),
        (True, True, False, False, False),
        (False, True, False, False, False),
        (False, False, False, False, False),
        (False, True, True, True, True),
    ],
)
def test_who_may_ask(server, tmp_path, monkeypatch, real_chips, emulated, skip, explicit, asks):
    machine, emulator = tmp_path / "machine", tmp_path / "emulator"
    install_chips(emulator, resolve_slice("v4-8"))
    if real_chips:
        install_chips(machine, resolve_slice("v4-8"))
    # The real PCI bus is the one piece of hardware that no variable can move.
    monkeypatch.setattr(metadata, "tpu_functions", lambda root: pci.tpu_functions(emulator if root.name else machine))
    monkeypatch.setenv("TPU_RAY_HOST_ROOT", str(emulator) if emulated else "/")
    env = ({"TPU_SKIP_MDS_QUERY": "0"} if skip else {}) | (server.env if explicit else {})
    assert metadata.read_metadata([KEY], env) == ({KEY: "FALSE"} if asks else {})
    assert server.requests == ([KEY] if asks else [])


def test_proxies_are_not_used(server, monkeypatch):
    with fake_metadata() as proxy:
        monkeypatch.setenv("http_proxy", f"http://{proxy.address}")
        monkeypatch.setenv("no_proxy", "")
        assert metadata.read_metadata([KEY, "instance/absent"], server.env) == {KEY: "FALSE"}
        assert proxy.requests == []


def test_a_silent_server_is_given_up(server):
    server.answering.clear()
    with pytest.raises(metadata.MetadataError, match=KEY):
        metadata.read_metadata([KEY], server.env, timeout_s=0.05)


def test_a_malformed_address_is_an_error_of_ours():
    with pytest.raises(metadata.MetadataError, match="port"):
        metadata.read_metadata([KEY], {"GCE_METADATA_IP": "127.0.0.1:eighty"})


def test_notices(server):
    assert (preemption_notice(), maintenance_notice()) == (None, None)
    server.set("instance/maintenance-event", "TERMINATE_ON_HOST_MAINTENANCE")
    assert "TERMINATE_ON_HOST_MAINTENANCE" in maintenance_notice()
    assert preemption_notice() is None
    server.set(KEY, "TRUE")
    assert "preempting" in preemption_notice()


@pytest.mark.parametrize("answer", [None, 503, "", "<html>Sign in</html>"])
def test_a_bad_answer_is_no_notice_and_hides_none(server, answer):
    server.set("instance/maintenance-event", answer)
    assert (preemption_notice(), maintenance_notice()) == (None, None)
    server.set(KEY, "TRUE")
    assert preemption_notice()


@given(st.dictionaries(st.from_regex(r"[A-Z_]{1,12}", fullmatch=True), st.text("abc019,:x. ", max_size=12), max_size=5))
def test_tpu_env_round_trips_among_noise(values):
    text = "noise\n\n" + "".join(f"{key}: '{value}'\r\n" for key, value in values.items())
    assert identity.parse_tpu_env(text) == values


@given(hosts)
def test_both_endpoint_formats_give_the_hosts(hosts):
    assert identity.parse_endpoints(",".join(hosts)) == hosts
    assert identity.parse_endpoints(",".join(f"vm-{i}:{i}:{host}" for i, host in enumerate(hosts))) == hosts


@given(hosts, st.integers(1, 65535))
def test_lists_of_hosts_round_trip(hosts, port):
    assert identity.parse_hostnames(",".join(hosts)) == tuple(hosts)
    addresses = ",".join(f"[{host}]:{port}" if ":" in host else f"{host}:{port}" for host in hosts)
    assert identity.parse_addresses(addresses) == tuple((host, port) for host in hosts)
    assert identity.parse_hostnames(addresses) is None


@given(st.text() | st.text("0129,:x[]. -²٣"))
def test_parsers_take_any_text(text):
    entries = text.count(",") + 1
    assert len(identity.parse_endpoints(text)) == entries
    for parse in (identity.parse_hostnames, identity.parse_addresses, identity.parse_numbers):
        assert parse(text) is None or len(parse(text)) == entries
    assert identity.parse_port(text) is None or (text.isascii() and 0 < int(text) < 65536)
    assert all(key in text for key in identity.parse_tpu_env(text))
