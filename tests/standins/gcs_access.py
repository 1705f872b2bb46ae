"""Leads Google's clients to a stand-in that they take for the real service.

They skip gRPC, batches and credentials for an emulator's address. So the stand-in is a cloud of its own, with the
domain `localhost`, a certificate and a service account. It is also its clients' proxy, so no name is ever looked up.
"""

import json
import os
import ssl
import sys
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from functools import cache
from unittest import mock

import aiohttp.connector
import fsspec.config
import grpc
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from fsspec.asyn import sync

DOMAIN = "localhost"
HOST = f"storage.{DOMAIN}"
ACCOUNT = "trainer@example.com"

_USE_PROXY = {"session_kwargs": {"trust_env": True}}


@cache
def key_and_certificate():
    key, now = rsa.generate_private_key(65537, 2048), datetime.now(UTC)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, HOST)])
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - timedelta(1), now + timedelta(1))
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(HOST)]), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return private, certificate.public_bytes(pem)


def server_context(folder):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    (folder / "server.pem").write_bytes(b"".join(key_and_certificate()))
    context.load_cert_chain(folder / "server.pem")
    return context


def client_env(folder, address):
    key, certificate = key_and_certificate()
    trusted, account = folder / "trusted.pem", folder / "account.json"
    trusted.write_bytes(certificate)
    # Outside Google's own domain, an account signs its tokens itself.
    described = {"type": "service_account", "universe_domain": DOMAIN, "project_id": "stand-in"}
    login = {"client_email": ACCOUNT, "private_key": key.decode(), "token_uri": f"http://{address}/token"}
    account.write_text(json.dumps(described | login))
    return {
        "GOOGLE_CLOUD_UNIVERSE_DOMAIN": DOMAIN,
        "GOOGLE_APPLICATION_CREDENTIALS": str(account),
        "GOOGLE_CLOUD_PROJECT": "stand-in",
        **dict.fromkeys(["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH"], str(trusted)),
        **dict.fromkeys(["https_proxy", "grpc_proxy"], f"http://{address}"),
        "no_proxy": "127.0.0.1",
        "no_grpc_proxy": "127.0.0.0/8",
        "FSSPEC_GCS": json.dumps(_USE_PROXY),
        **dict.fromkeys(["GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"], address),
        # Tensorstore knows of no other domain.
        "TENSORSTORE_GCS_HTTP_URL": f"http://{address}",
        "GOOGLE_AUTH_TOKEN_FOR_TESTING": "stand-in",
        # Nor does TensorFlow, which etils prefers where it is installed.
        "EPATH_USE_TF": "false",
    }


@contextmanager
def in_this_process(env):
    """Its libraries may have read their variables already, and may hold connections to an earlier stand-in."""
    certificate = key_and_certificate()[1]

    def trusting(call_credentials):
        return grpc.composite_channel_credentials(grpc.ssl_channel_credentials(certificate), call_credentials)

    with (
        mock.patch.dict(os.environ, env),
        mock.patch.dict(fsspec.config.conf, gcs=_USE_PROXY),
        mock.patch.object(grpc, "compute_engine_channel_credentials", trusting),
        mock.patch.object(
            aiohttp.connector, "_SSL_CONTEXT_VERIFIED", ssl.create_default_context(cadata=certificate.decode())
        ),
    ):
        os.environ.pop("STORAGE_EMULATOR_HOST", None)
        yield


def close_clients():
    """A stream that is left open would be tried again after its stand-in has gone."""
    if gcsfs := sys.modules.get("gcsfs"):
        for client in list(gcsfs.GCSFileSystem._cache.values()):
            if hasattr(client, "_close_resources"):
                sync(client.loop, client._close_resources)
        gcsfs.GCSFileSystem.clear_instance_cache()
    if etils := sys.modules.get("etils.epath.backend"):
        etils.fsspec_backend._get_filesystem.cache_clear()
    if orbax := sys.modules.get("orbax.checkpoint._src.path.gcs_utils"):
        for cached in (orbax._get_storage_client, orbax._get_storage_control_client, orbax._get_bucket_info):
            cached.cache_clear()
