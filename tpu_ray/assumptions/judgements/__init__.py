"""A function for each assumption, and a module for each heading, under their names in docs/assumptions.md."""

from tpu_ray.assumptions.judgements import hosts, memory, recovery, runtimes

JUDGEMENTS = (
    hosts.identity,
    hosts.variables,
    hosts.pci,
    hosts.device_files,
    hosts.ray_resources,
    hosts.ray_labels,
    hosts.open_ports,
    runtimes.forked_runtime,
    runtimes.devices,
    runtimes.whole_slice,
    runtimes.process_index,
    runtimes.collective,
    runtimes.multislice,
    runtimes.isolated,
    runtimes.libtpu_port,
    runtimes.holder,
    runtimes.torch_launch,
    memory.usable_hbm,
    memory.memory_in_use,
    memory.metrics_port,
    recovery.same_bits,
    recovery.dead_peer,
    recovery.chips_released,
    recovery.restart,
    recovery.serialized_step,
    recovery.notice_keys,
    recovery.preemption,
)
