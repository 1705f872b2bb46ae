"""Use by host and device, as an image."""

from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from tpu_ray.core.messages import DeviceMemory
from tpu_ray.core.text import size
from tpu_ray.diagnosis.memory_report import by_host

# In pixels.
_MARGIN, _TOP = 80, 64
_CELL_WIDTH, _CELL_HEIGHT = 130, 30
_MAX_HEIGHT = 768

_MAX_ROWS = 256


def draw_memory(readings: list[DeviceMemory], path: Path) -> None:
    """A bar for each device, against the fullest. With many hosts, the rows get thin, and then are shared."""
    hosts = list(by_host(readings).values())
    devices, hosts_per_row = max(map(len, hosts)), -(-len(hosts) // _MAX_ROWS)
    rows = [hosts[first : first + hosts_per_row] for first in range(0, len(hosts), hosts_per_row)]
    height = min(_CELL_HEIGHT, _MAX_HEIGHT // len(rows))
    fullest = max(reading.bytes_used or 0 for reading in readings) or 1
    image = Image.new("RGB", (_MARGIN + max(4, devices) * _CELL_WIDTH, _TOP + height * len(rows) + 10), "white")
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(14)
    title = f"Memory in use: at most {size(fullest)}, of {size(readings[0].bytes_limit)}"
    draw.text((10, 6), title + " (emulated)" * readings[0].emulated, "black", font)
    if hosts_per_row > 1:
        draw.text((10, 23), f"Each bar is the fullest of {hosts_per_row} hosts", "black", font)
    for column in range(devices):
        draw.text((_MARGIN + column * _CELL_WIDTH, _TOP - 22), f"device {column}", "black", font)
    for row, band in enumerate(rows):
        top = _TOP + row * height
        if row % -(-_CELL_HEIGHT // height) == 0:
            draw.text((10, top + 5), f"host {band[0][0].rank}", "black", font)
        for column, alike in enumerate(zip(*band, strict=False)):
            used = max(alike, key=lambda reading: reading.bytes_used or 0).bytes_used
            left, bottom = _MARGIN + column * _CELL_WIDTH, top + height - 1 - height // 8
            draw.rectangle((left, top, left + _CELL_WIDTH - 8, bottom), "whitesmoke")
            draw.rectangle((left, top, left + (_CELL_WIDTH - 8) * (used or 0) // fullest, bottom), "skyblue")
            if height == _CELL_HEIGHT:
                draw.text((left + 6, top + 5), size(used), "black", font)
    image.save(path)
