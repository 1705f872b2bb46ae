"""Facts of healthy hosts, for tests to spoil, and stand-in packages."""

from dataclasses import replace

from tpu_ray.diagnosis.facts import HostFacts, Package, PythonFacts, Source, Variable
from tpu_ray.emulator.hardware import host_variables
from tpu_ray.slices.pci import files_per_chip

JAX_PINS = ("jaxlib<=0.10.2,>=0.10.1", 'libtpu==0.0.42.*; extra == "tpu"', 'jaxlib==0.10.1; extra == "ci"')
JAX = {"jax": Package("0.10.2", JAX_PINS), "jaxlib": Package("0.10.2"), "libtpu": Package("0.0.42.1")}
TORCH = {
    "torch": Package("2.9.0+cpu"),
    "torch_xla": Package("2.9.0", ('libtpu==0.0.21; extra == "tpu"', 'jax==0.7.1; extra == "pallas"')),
    "libtpu": Package("0.0.21"),
}


def python_with(packages, version="3.11.9"):
    return PythonFacts("/opt/env/bin/python", version, packages, frozenset(packages))


def healthy_hosts(shape, num_slices=1, source=Source.ENVIRONMENT, packages=JAX):
    """GKE's hosts or, with metadata as the source, GCE's."""
    hosts = []
    for index in range(num_slices):
        names = [f"workers-{index}-{worker}.ray-headless" for worker in range(shape.hosts)]
        shared = host_variables(shape, f"workers-{index}", 0) | {"TPU_WORKER_HOSTNAMES": ",".join(names)}
        if "TPU_PROCESS_ADDRESSES" in shared:
            shared["TPU_PROCESS_ADDRESSES"] = ",".join(f"{name}:8471" for name in names)
        if num_slices > 1:
            shared |= {"MEGASCALE_NUM_SLICES": str(num_slices), "MEGASCALE_SLICE_ID": str(index)}
        if source is Source.METADATA:
            del shared["TPU_SKIP_MDS_QUERY"]
        files = shape.chips_per_host * files_per_chip(shape.generation.name)
        for worker in range(shape.hosts):
            rank = len(hosts)
            values = shared | {"TPU_WORKER_ID": str(worker)}
            hosts.append(
                HostFacts(
                    rank=rank,
                    address=f"10.0.{rank // 250}.{rank % 250 + 1}",
                    advertised_tpus=shape.chips_per_host,
                    chips=shape.chips_per_host,
                    device_files=tuple(f"/dev/vfio/{group}" for group in range(files)),
                    python=python_with(packages),
                    actor_python_version="3.11.9",
                    variables={name: Variable(value, source) for name, value in values.items()},
                )
            )
    return hosts


def with_variables(host, source=Source.ENVIRONMENT, **values):
    """None removes a variable."""
    variables = host.variables | {name: Variable(value, source) for name, value in values.items()}
    return replace(host, variables={name: each for name, each in variables.items() if each.value is not None})


def install_package(folder, name, version, requires=()):
    """A package that fails if anything imports it. Put `folder` on PYTHONPATH."""
    info = folder / f"{name}-{version}.dist-info"
    info.mkdir(parents=True)
    lines = [
        "Metadata-Version: 2.1",
        f"Name: {name}",
        f"Version: {version}",
        *(f"Requires-Dist: {r}" for r in requires),
    ]
    (info / "METADATA").write_text("\n".join(lines) + "\n")
    (folder / f"{name}.py").write_text("raise SystemExit('a probe imported me')\n")
