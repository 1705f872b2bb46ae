"""HBM figures from the service that libtpu runs while a process holds the chips."""

import os
from typing import Any

METRICS_TIMEOUT_S = 2.0
USED = "tpu.runtime.hbm.memory.usage.bytes"
TOTAL = "tpu.runtime.hbm.memory.total.bytes"
_USUAL_PORT = "8431"


def read_hbm(num_devices: int, timeout_s: float = METRICS_TIMEOUT_S) -> list[tuple[int | None, int | None]]:
    """Bytes used and in all, in the order of the devices' ids. None for what the service does not tell."""
    unknown: list[int | None] = [None] * num_devices
    try:
        import grpc

        # Only tpu-info's stubs: its own readers wait without a deadline, and fail whole if one figure is missing.
        from tpu_info.proto.tpu_metric_service_pb2 import MetricRequest
        from tpu_info.proto.tpu_metric_service_pb2_grpc import RuntimeMetricServiceStub
    except ImportError:
        return list(zip(unknown, unknown, strict=True))

    def ask(service: Any, name: str) -> list[int | None]:
        try:
            gauges = service.GetRuntimeMetric(MetricRequest(metric_name=name), timeout=timeout_s).metric.metrics
        except grpc.RpcError:
            return unknown
        # With some missing, nothing says which device the others belong to.
        if len(gauges) != num_devices:
            return unknown
        by_id = sorted(gauges, key=lambda each: each.attribute.value.int_attr)
        return [each.gauge.as_int if each.gauge.HasField("as_int") else None for each in by_id]

    port = os.environ.get("TPU_RUNTIME_METRICS_PORTS", "").partition(",")[0].strip() or _USUAL_PORT
    options = [("grpc.enable_http_proxy", 0)]
    with grpc.secure_channel(f"127.0.0.1:{port}", grpc.local_channel_credentials(), options) as channel:
        service = RuntimeMetricServiceStub(channel)
        return list(zip(ask(service, USED), ask(service, TOTAL), strict=True))
