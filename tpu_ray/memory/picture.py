"""Use by host and device, as an image."""

from pathlib import Path

import numpy as np

from tpu_ray.diagnosis.memory import DeviceMemory
from tpu_ray.diagnosis.memory_report import by_host
from tpu_ray.text import size

_MOST_LABELLED_HOSTS = 16


def draw_memory(readings: list[DeviceMemory], path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import FuncFormatter, MaxNLocator

    hosts = list(by_host(readings).values())
    used = np.array([[np.nan if r.bytes_used is None else r.bytes_used for r in own] for own in hosts], float)
    figure = Figure(figsize=(2.5 + 1.2 * used.shape[1], min(10, 1.6 + 0.5 * len(hosts))), layout="constrained")
    axes = figure.subplots()
    image = axes.imshow(used, vmin=0, vmax=1.6 * np.nan_to_num(used).max() or 1, cmap="Blues", aspect="auto")
    figure.colorbar(image, format=FuncFormatter(lambda value, _: size(value)))
    emulated = " (emulated)" if readings[0].emulated else ""
    axes.set(xlabel="device", ylabel="host", title=f"Memory in use, of {size(readings[0].bytes_limit)} each{emulated}")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    if len(hosts) <= _MOST_LABELLED_HOSTS:
        for row, own in enumerate(hosts):
            for column, reading in enumerate(own):
                axes.text(column, row, size(reading.bytes_used), ha="center", va="center", fontsize=9)
    figure.savefig(path)
