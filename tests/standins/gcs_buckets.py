"""What the stand-in for Cloud Storage holds, and the rules that its JSON and gRPC sides share."""

import itertools
import threading
from dataclasses import dataclass

from tests.standins.gcs_access import ACCOUNT


@dataclass
class Request:
    method: str
    name: str
    """'bucket/key', or 'bucket'."""
    byte_range: tuple[int, int] | None = None
    """The start and the exclusive end of what a download was sent. None for any other request."""


class Refusal(Exception):
    """An HTTP status and a message."""


class Buckets:
    """The account has the role Storage Object User, which does not let it look at a bucket itself."""

    def __init__(self):
        self.objects = {}
        """'bucket/key' -> bytes."""
        self.buckets = {"bucket", "hierarchical", "zonal"}
        """`put` adds to these. Any other bucket does not exist."""
        self.hierarchical, self.zonal = {"hierarchical"}, {"zonal"}
        self.folders = set()
        """'bucket/folder/', in the buckets of those two kinds. A folder outlasts its objects."""
        self.unfinalized = set()
        """Objects of a zonal bucket that may still grow."""
        self.read_only = set()
        """Buckets that answer every change with 403."""
        self.hides_layouts = False
        self.requests = []
        self.lock = threading.RLock()
        self._numbers = itertools.count(1_735_689_600_000_000)
        self._generations = {}

    def put(self, name, data, finalized=True):
        with self.lock:
            self.buckets.add(name.partition("/")[0])
            self.objects[name] = bytes(data)
            self._generations[name] = next(self._numbers)
            (self.unfinalized.discard if finalized else self.unfinalized.add)(name)
            self.add_folders(name)

    def delete(self, name):
        self.unfinalized.discard(name)
        return self.objects.pop(name)

    def has_folders(self, bucket):
        return bucket in self.hierarchical | self.zonal

    def add_folders(self, name):
        parts = name.split("/")
        if self.has_folders(parts[0]):
            self.folders.update("/".join(parts[:end]) + "/" for end in range(2, len(parts)))

    def bytes_sent(self, name):
        return sum(end - start for start, end in self.ranges(name))

    def ranges(self, name):
        return [request.byte_range for request in self.requests if request.name == name and request.byte_range]

    def generation(self, name):
        return str(self._generations.get(name, 1) if name in self.objects else 0)

    def check(self, bucket, permission):
        if bucket not in self.buckets:
            raise Refusal(404, "The specified bucket does not exist.")
        if permission.startswith("buckets") or (bucket in self.read_only and permission.endswith(("create", "delete"))):
            raise Refusal(
                403,
                f"{ACCOUNT} does not have storage.{permission} access to the Google Cloud Storage resource. "
                f"Permission 'storage.{permission}' denied on resource (or it may not exist).",
            )

    def check_exists(self, name, generation=None):
        if name not in self.objects or (generation and generation != self.generation(name)):
            raise Refusal(404, f"No such object: {name}")

    def check_generation(self, name, query):
        generation = self.generation(name)
        if query.get("ifGenerationMatch", generation) != generation:
            raise Refusal(412, "At least one of the pre-conditions you specified did not hold.")
        if query.get("ifGenerationNotMatch") == generation:
            raise Refusal(304, "")
