"""libtpu's metrics service, on loopback."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
from tpu_info.metrics import MetricName
from tpu_info.proto import tpu_metric_service_pb2 as messages
from tpu_info.proto import tpu_metric_service_pb2_grpc as service

USED = MetricName.MEMORY_USAGE.value
TOTAL = MetricName.TOTAL_MEMORY.value
DUTY_CYCLE = MetricName.DUTY_CYCLE_PCT.value
HANGS = object()


class _Metrics(service.RuntimeMetricServiceServicer):
    def __init__(self, gauges):
        self.gauges, self.closing = gauges, threading.Event()

    def GetRuntimeMetric(self, request, context):
        if self.gauges.get(request.metric_name) is HANGS:
            self.closing.wait()
        if not isinstance(by_device := self.gauges.get(request.metric_name), dict):
            context.abort(grpc.StatusCode.NOT_FOUND, "no such metric")
        response = messages.MetricResponse()
        for device_id, value in by_device.items():
            metric = response.metric.metrics.add()
            metric.attribute.value.int_attr = device_id
            if value is not None:
                setattr(metric.gauge, "as_double" if request.metric_name == DUTY_CYCLE else "as_int", value)
        return response


@contextmanager
def metrics_service(gauges):
    """`gauges` has each metric's values by device id. Gives the port."""
    metrics, server = _Metrics(gauges), grpc.server(ThreadPoolExecutor(2))
    service.add_RuntimeMetricServiceServicer_to_server(metrics, server)
    port = server.add_secure_port("127.0.0.1:0", grpc.local_server_credentials())
    server.start()
    try:
        yield port
    finally:
        metrics.closing.set()
        server.stop(None).wait()
