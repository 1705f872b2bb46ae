"""A file's bytes as text, a chunk at a time, whatever its compression, Unicode encoding and line ends."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Callable, Iterator
from itertools import chain
from typing import IO

from tpu_ray.core import InputError, files, unicode_encoding
from tpu_ray.core.files import shown

# Larger chunks fragment the heap: at 256 KiB, resident memory doubled over a 1 GB file.
CHUNK_BYTES = 2**16

_SAMPLE_BYTES = 4096
_GZIP_SIGNATURE = b"\x1f\x8b"
_OTHER_FORMATS = {
    rb"PK\x03\x04": "a zip archive or an Office file",
    rb"BZh[1-9]1AY&SY": "compressed with bzip2",
    rb"\xfd7zXZ\x00": "compressed with xz",
    rb"\x28\xb5\x2f\xfd": "compressed with zstd",
    rb"\x1f\x8b": "gzipped twice",
    rb"PAR1\x15": "a Parquet file",
    rb"%PDF-\d": "a PDF",
    rb".{257}ustar[\x00 ]{2}|.{257}ustar\x0000": "a tar archive",
    rb"version https://git-lfs\.github\.com/spec": "a Git LFS pointer, which `git lfs pull` replaces with the data",
}
# White space, backspace and escape are left out: logs and manual pages hold them.
_CONTROL_CHARACTER = re.compile(r"[\x00-\x07\x0e-\x1a\x1c-\x1f]")
_TAKES = "data.path takes text or JSON Lines, plain or gzipped; use a pattern such as *.txt to leave other files out."


def read_text(location: str, on_read: Callable[[int], None]) -> Iterator[str]:
    """Chunks with no byte-order mark, and \\n for every line end. `on_read` gets the stored bytes read so far."""
    name = shown(location)
    chunks = _read_bytes(location, on_read)
    head = next(chunks, b"")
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
                f"{error.encoding.upper()} here. If the file is in another encoding, convert it, "
                "as with `iconv -f WINDOWS-1252 -t UTF-8`."
            ) from None
        if "\0" in text:
            line += text.count("\n", 0, text.index("\0"))
            raise InputError(f"{name}, line {line}: a NUL byte, so the file is binary or damaged. {_TAKES}")
        line += text.count("\n")
        yield text


def _read_bytes(location: str, on_read: Callable[[int], None]) -> Iterator[bytes]:
    try:
        with files.as_os_error(location), files.open_file(location) as file:
            # By content: downloads are often unpacked and still named .gz, or the reverse.
            gzipped = file.read(len(_GZIP_SIGNATURE)) == _GZIP_SIGNATURE
            file.seek(0)
            for chunk in _gunzip(file, location) if gzipped else iter(lambda: file.read(CHUNK_BYTES), b""):
                on_read(file.tell())
                yield chunk
    except OSError as error:
        raise InputError(f"Can't read {shown(location)}: {files.reason(error)}.") from error


def _gunzip(file: IO[bytes], location: str) -> Iterator[bytes]:
    try:
        with gzip.GzipFile(fileobj=file, mode="rb") as unpacked:
            yield from iter(lambda: unpacked.read(CHUNK_BYTES), b"")
    except EOFError:
        raise InputError(f"{shown(location)} is a truncated gzip file. Copy or download it again.") from None
    except (gzip.BadGzipFile, zlib.error) as error:
        raise InputError(f"{shown(location)} is a damaged gzip file: {shown(error)}.") from None


def _refuse_binary(name: str, sample: bytes, encoding: str) -> None:
    for signature, kind in _OTHER_FORMATS.items():
        if re.match(signature, sample, re.S):
            raise InputError(f"{name} is {kind}. {_TAKES}")
    text = sample.decode(encoding, errors="replace")
    # With no byte-order mark, a file of 16-bit numbers can pass for text in some script.
    is_doubtful = encoding in ("utf-16-le", "utf-16-be") and sum(map(str.isascii, text)) <= len(text) // 20
    if is_doubtful or len(_CONTROL_CHARACTER.findall(text)) > max(1, len(text) // 20):
        raise InputError(f"{name} is binary, not text. {_TAKES}")
