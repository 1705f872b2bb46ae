"""Cloud Storage's gRPC side: a bucket's layout, its folders, and the streams of a zonal bucket."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import google_crc32c
import grpc
from google.cloud import _storage_v2 as storage
from google.cloud import storage_control_v2 as control
from google.protobuf.empty_pb2 import Empty

from tests.standins.gcs_access import key_and_certificate
from tests.standins.gcs_buckets import Refusal, Request

_CODES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    403: grpc.StatusCode.PERMISSION_DENIED,
    404: grpc.StatusCode.NOT_FOUND,
    409: grpc.StatusCode.ALREADY_EXISTS,
    412: grpc.StatusCode.FAILED_PRECONDITION,
}
_MESSAGE_BYTES = 2**21


def _bucket(resource):
    return resource.split("/")[3]


def _folder(resource):
    return f"{_bucket(resource)}/{resource.partition('/folders/')[2].rstrip('/')}/"


def _described(folder):
    bucket, _, key = folder.partition("/")
    return control.Folder(name=f"projects/_/buckets/{bucket}/folders/{key}", metageneration=1)


class _Service:
    def __init__(self, gcs):
        self._gcs = gcs

    def layout(self, request):
        gcs, bucket = self._gcs, _bucket(request.name)
        gcs.requests.append(Request("GetStorageLayout", bucket))
        gcs.check(bucket, "objects.list")
        if gcs.hides_layouts:
            raise Refusal(403, "Request is prohibited by organization's policy.")
        return control.StorageLayout(
            name=request.name,
            location_type="zone" if bucket in gcs.zonal else "region",
            hierarchical_namespace={"enabled": gcs.has_folders(bucket)},
        )

    def _existing(self, resource, permission):
        self._check_folders(_bucket(resource), permission)
        if _folder(resource) not in self._gcs.folders:
            raise Refusal(404, "The folder does not exist.")
        return _folder(resource)

    def _check_folders(self, bucket, permission):
        self._gcs.check(bucket, permission)
        if not self._gcs.has_folders(bucket):
            raise Refusal(412, "The bucket does not support hierarchical namespace.")

    def get_folder(self, request):
        return _described(self._existing(request.name, "folders.get"))

    def create_folder(self, request):
        self._check_folders(bucket := _bucket(request.parent), "folders.create")
        folder = f"{bucket}/{request.folder_id.rstrip('/')}/"
        if folder in self._gcs.folders:
            raise Refusal(409, "The folder already exists.")
        if not request.recursive and folder[:-1].rpartition("/")[0] + "/" not in {f"{bucket}/", *self._gcs.folders}:
            raise Refusal(412, "The parent folder does not exist.")
        self._gcs.add_folders(folder)
        return _described(folder)

    def delete_folder(self, request):
        gcs, folder = self._gcs, self._existing(request.name, "folders.delete")
        if any(name.startswith(folder) for name in (*gcs.objects, *(gcs.folders - {folder}))):
            raise Refusal(412, "The folder is not empty.")
        gcs.folders.remove(folder)
        return Empty()

    def list_folders(self, request):
        self._check_folders(bucket := _bucket(request.parent), "folders.list")
        found = sorted(name for name in self._gcs.folders if name.startswith(f"{bucket}/{request.prefix}"))
        return control.ListFoldersResponse(folders=[_described(name) for name in found])

    def _object(self, name):
        gcs, (bucket, _, key) = self._gcs, name.partition("/")
        data, generation = gcs.objects[name], int(gcs.generation(name))
        found = storage.Object(bucket=f"projects/_/buckets/{bucket}", name=key, size=len(data), generation=generation)
        if name not in gcs.unfinalized:
            found.finalize_time = {"seconds": int(time.time())}
            found.checksums = {"crc32c": google_crc32c.value(data)}
        return found

    def write(self, requests):
        """The object replaces any other as soon as the stream opens, and grows as it is written."""
        gcs, spec = self._gcs, next(requests).write_object_spec
        name = f"{_bucket(spec.resource.bucket)}/{spec.resource.name}"
        with gcs.lock:
            gcs.requests.append(Request("BidiWriteObject", name))
            gcs.check(_bucket(spec.resource.bucket), "objects.create")
            if "if_generation_match" in spec:
                gcs.check_generation(name, {"ifGenerationMatch": str(spec.if_generation_match)})
            gcs.put(name, b"", finalized=False)
            opened = self._object(name)
        yield storage.BidiWriteObjectResponse(resource=opened)
        for request in requests:
            with gcs.lock:
                gcs.check(_bucket(spec.resource.bucket), "objects.create")
                gcs.check_generation(name, {"ifGenerationMatch": str(opened.generation)})
                gcs.objects[name] += request.checksummed_data.content
                if request.finish_write:
                    gcs.unfinalized.remove(name)
                written = self._object(name)
            if request.finish_write:
                yield storage.BidiWriteObjectResponse(resource=written)
                return
            if request.state_lookup:
                yield storage.BidiWriteObjectResponse(persisted_size=written.size)
        yield storage.BidiWriteObjectResponse(persisted_size=len(gcs.objects.get(name, b"")))

    def read(self, requests):
        gcs, spec = self._gcs, next(requests).read_object_spec
        name = f"{_bucket(spec.bucket)}/{spec.object_}"
        with gcs.lock:
            gcs.check(_bucket(spec.bucket), "objects.get")
            gcs.check_exists(name, str(spec.generation or ""))
            data, opened = gcs.objects[name], self._object(name)
        yield storage.BidiReadObjectResponse(metadata=opened)
        for wanted in (wanted for request in requests for wanted in request.read_ranges):
            end = min(wanted.read_offset + (wanted.read_length or len(data)), len(data))
            gcs.requests.append(Request("BidiReadObject", name, (wanted.read_offset, end)))
            for start in range(wanted.read_offset, end, _MESSAGE_BYTES):
                part = data[start : min(start + _MESSAGE_BYTES, end)]
                sent = storage.ObjectRangeData(
                    checksummed_data={"content": part, "crc32c": google_crc32c.value(part)},
                    read_range={"read_offset": start, "read_length": len(part), "read_id": wanted.read_id},
                    range_end=start + len(part) == end,
                )
                yield storage.BidiReadObjectResponse(object_data_ranges=[sent])


@contextmanager
def _as_status(context):
    try:
        yield
    except Refusal as refusal:
        context.abort(_CODES[refusal.args[0]], refusal.args[1])


def _serialize(message):
    return b"" if isinstance(message, Empty) else type(message).serialize(message)


@contextmanager
def grpc_server(gcs):
    """Yields its port."""

    def single(function, kind):
        def answer(request, context):
            with _as_status(context), gcs.lock:
                return function(request)

        return grpc.unary_unary_rpc_method_handler(answer, kind.deserialize, _serialize)

    def stream(function, kind):
        def answer(requests, context):
            with _as_status(context):
                yield from function(requests)

        return grpc.stream_stream_rpc_method_handler(answer, kind.deserialize, _serialize)

    service = _Service(gcs)
    methods = {
        "google.storage.control.v2.StorageControl": {
            "GetStorageLayout": single(service.layout, control.GetStorageLayoutRequest),
            "GetFolder": single(service.get_folder, control.GetFolderRequest),
            "CreateFolder": single(service.create_folder, control.CreateFolderRequest),
            "DeleteFolder": single(service.delete_folder, control.DeleteFolderRequest),
            "ListFolders": single(service.list_folders, control.ListFoldersRequest),
        },
        "google.storage.v2.Storage": {
            "BidiWriteObject": stream(service.write, storage.BidiWriteObjectRequest),
            "BidiReadObject": stream(service.read, storage.BidiReadObjectRequest),
        },
    }
    # gcsfs keeps idle streams open, and each holds a thread.
    server = grpc.server(
        ThreadPoolExecutor(300), [grpc.method_handlers_generic_handler(*own) for own in methods.items()]
    )
    port = server.add_secure_port("127.0.0.1:0", grpc.ssl_server_credentials([key_and_certificate()]))
    server.start()
    try:
        yield port
    finally:
        server.stop(0).wait()
