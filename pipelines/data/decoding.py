"""A file's bytes as text, a chunk at a time, whatever its compression, Unicode encoding and line ends."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import IO

from tpu_ray.core import InputError, files, unicode_encoding
from tpu_ray.core.files import shown

OnRead = Callable[[int], None]
"""Gets the stored bytes that have been read so far."""

# Larger chunks fragment the heap: at 256 KiB, resident memory doubled over a 1 GB file.
CHUNK_BYTES = 2**16

_SAMPLE_BYTES = 4096
_GZIP_SIGNATURE = b"\x1f\x8b"
# pzstd begins with a frame that is to be skipped.
_ZSTD_SIGNATURES = (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")
_OTHER_FORMATS = {
    rb"PK\x03\x04": "a zip archive or an Office file",
    rb"BZh[1-9]1AY&SY": "compressed with bzip2",
    rb"\xfd7zXZ\x00": "compressed with xz",
    rb"\x28\xb5\x2f\xfd|\x1f\x8b\x08": "compressed twice",
    rb"PAR1\x15": "a Parquet file under another name",
    rb"%PDF-\d": "a PDF",
    rb".{257}ustar[\x00 ]{2}|.{257}ustar\x0000": "a tar archive",
    rb"version https://git-lfs\.github\.com/spec": "a Git LFS pointer, which `git lfs pull` replaces with the data",
}
# White space, backspace and escape are left out: logs and manual pages hold them.
_CONTROL_CHARACTER = re.compile(r"[\x00-\x07\x0e-\x1a\x1c-\x1f]")
_TAKES = (
    "data.path takes text, JSON, CSV, TSV, Parquet, Arrow and token files, plain or with gzip or zstd. "
    "Use a pattern such as *.txt to leave other files out."
)


def unreported(position: int) -> None:
    """For a look at a file that is not its reading."""


def read_text(location: str, encoding: str | None = None, on_read: OnRead = unreported) -> Iterator[str]:
    """Chunks with no byte-order mark, and \\n for every line end."""
    name = shown(location)
    chunks = read_bytes(location, on_read)
    head = next(chunks, b"")
    refuse_other_formats(name, head)
    has_mark = head.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE))
    if has_mark or not encoding:
        encoding = unicode_encoding(head[:_SAMPLE_BYTES])
        _refuse_binary(name, head[:_SAMPLE_BYTES], encoding)
    decoder = codecs.getincrementaldecoder(encoding)()
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    line = 1
    for chunk in chain([head], chunks, [None]):
        try:
            text = newlines.decode(decoder.decode(chunk or b"", final=chunk is None), final=chunk is None)
        except UnicodeDecodeError as error:
            line += newlines.decode(error.object[: error.start].decode(error.encoding), final=True).count("\n")
            raise InputError(
                f"{name}, line {line}: byte 0x{error.object[error.start]:02x} is not valid "
                f"{encoding.upper().removesuffix('-SIG')} here. If the file is in another encoding, say which, "
                "as in data.encoding=windows-1252. If it holds token ids, set data.token_dtype."
            ) from None
        if "\0" in text:
            line += text.count("\n", 0, text.index("\0"))
            raise InputError(f"{name}, line {line}: a NUL byte, so the file is binary or damaged. {_TAKES}")
        line += text.count("\n")
        yield text


@contextmanager
def opened(location: str) -> Iterator[IO[bytes]]:
    try:
        with files.as_os_error(location), files.open_file(location) as file:
            yield file
    except OSError as error:
        raise InputError(f"Can't read {shown(location)}: {files.reason(error)}.") from error


def read_bytes(location: str, on_read: OnRead = unreported) -> Iterator[bytes]:
    """Unpacked. That goes by content: downloads are often unpacked and still named .gz, or the reverse."""
    with opened(location) as file:
        start = file.read(4)
        file.seek(0)
        if start.startswith(_GZIP_SIGNATURE):
            chunks = _gunzip(file, location)
        else:
            chunks = _unzstd(file, location) if start in _ZSTD_SIGNATURES else iter(lambda: file.read(CHUNK_BYTES), b"")
        for chunk in chunks:
            on_read(file.tell())
            yield chunk


def refuse_other_formats(name: str, head: bytes) -> None:
    for signature, kind in _OTHER_FORMATS.items():
        if re.match(signature, head, re.S):
            raise InputError(f"{name} is {kind}. {_TAKES}")


def _gunzip(file: IO[bytes], location: str) -> Iterator[bytes]:
    try:
        with gzip.GzipFile(fileobj=file, mode="rb") as unpacked:
            yield from iter(lambda: unpacked.read(CHUNK_BYTES), b"")
    except EOFError:
        raise InputError(f"{shown(location)} is a truncated gzip file. Copy or download it again.") from None
    except (gzip.BadGzipFile, zlib.error) as error:
        raise InputError(f"{shown(location)} is a damaged gzip file: {shown(error)}.") from None


def _unzstd(file: IO[bytes], location: str) -> Iterator[bytes]:
    import pyarrow  # Not at the top, since most runs never need it.

    try:
        with pyarrow.CompressedInputStream(file, "zstd") as unpacked:
            yield from iter(lambda: unpacked.read(CHUNK_BYTES), b"")
    except OSError as error:
        raise InputError(f"{shown(location)} is a damaged or truncated zstd file: {shown(error)}.") from None


def _refuse_binary(name: str, sample: bytes, encoding: str) -> None:
    text = sample.decode(encoding, errors="replace")
    # With no byte-order mark, a file of 16-bit numbers can pass for text in some script. It has hardly a space.
    is_doubtful = encoding in ("utf-16-le", "utf-16-be") and (
        sum(map(str.isascii, text)) <= len(text) // 20 or text.count(" ") + text.count("\n") < len(text) // 200
    )
    if is_doubtful or len(_CONTROL_CHARACTER.findall(text)) > max(1, len(text) // 20):
        raise InputError(
            f"{name} is binary, not text. If it holds token ids, set data.token_dtype to uint16 or int32. "
            f"If it is text after all, set data.encoding. {_TAKES}"
        )
