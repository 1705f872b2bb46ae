"""Use by host and device, as an image."""

from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from tpu_ray.diagnosis.memory import DeviceMemory
from tpu_ray.diagnosis.memory_report import by_host
from tpu_ray.text import size

_MARGIN, _TOP, _CELL_WIDTH, _CELL_HEIGHT, _MOST_HEIGHT = 80, 64, 130, 30, 960


def draw_memory(readings: list[DeviceMemory], path: Path) -> None:
    """A bar for each device, against the fullest. With many hosts, the rows get thin and lose their labels."""
    hosts = by_host(readings)
    devices = max(map(len, hosts.values()))
    height = max(1, min(_CELL_HEIGHT, _MOST_HEIGHT // len(hosts)))
    fullest = max(reading.bytes_used or 0 for reading in readings) or 1
    image = Image.new("RGB", (_MARGIN + max(4, devices) * _CELL_WIDTH, _TOP + height * len(hosts) + 10), "white")
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(14)
    emulated = " (emulated)" if readings[0].emulated else ""
    draw.text(
        (10, 10), f"Memory in use: at most {size(fullest)}, of {size(readings[0].bytes_limit)}{emulated}", "black", font
    )
    for column in range(devices):
        draw.text((_MARGIN + column * _CELL_WIDTH, _TOP - 22), f"device {column}", "black", font)
    for row, (rank, own) in enumerate(hosts.items()):
        top = _TOP + row * height
        if row % -(-_CELL_HEIGHT // height) == 0:
            draw.text((10, top + 5), f"host {rank}", "black", font)
        for column, reading in enumerate(own):
            left, bottom = _MARGIN + column * _CELL_WIDTH, top + max(0, height - 4)
            draw.rectangle((left, top, left + _CELL_WIDTH - 8, bottom), "whitesmoke")
            draw.rectangle(
                (left, top, left + (_CELL_WIDTH - 8) * (reading.bytes_used or 0) // fullest, bottom), "skyblue"
            )
            if height == _CELL_HEIGHT:
                draw.text((left + 6, top + 5), size(reading.bytes_used), "black", font)
    image.save(path)
