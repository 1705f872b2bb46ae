"""Opens logs as people keep them: plain, compressed, in an archive or in a folder, and in any encoding."""

import bz2
import codecs
import gzip
import lzma
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

from tpu_ray.core.text import unicode_encoding
from tpu_ray.diagnosis.logs.windows import CHUNK_BYTES

_COMPRESSED: dict[bytes, Callable[[Any], Any]] = {b"\x1f\x8b": gzip.open, b"BZh9": bz2.open, b"\xfd7zXZ": lzma.open}
_ZIP, _TAR, _TAR_AT = b"PK\x03\x04", b"ustar", 257
# zipfile raises the last two for a password, and for a compression that it lacks.
_DAMAGE = (EOFError, OSError, zlib.error, lzma.LZMAError, tarfile.TarError, zipfile.BadZipFile, RuntimeError)
_MAX_DEPTH = 4


class LogFiles:
    """Each file is read once, and a stream is never sought."""

    def __init__(self, logs: Sequence[IO[bytes] | Path]) -> None:
        self._logs = logs
        self.damage: list[str] = []
        """Why the reading of a packed file ended early."""

    def texts(self) -> Iterator[tuple[str, Iterator[str]]]:
        """Each file's name, which is empty for a log that came alone, and its text in pieces."""
        for log in self._logs:
            if not isinstance(log, Path):
                yield from self._unpack("", log, 0)
                continue
            for path in sorted(filter(Path.is_file, log.rglob("*"))) if log.is_dir() else [log]:
                with path.open("rb") as stream:
                    yield from self._unpack("" if path is log and len(self._logs) == 1 else str(path), stream, 0)

    def _unpack(self, name: str, stream: Any, depth: int) -> Iterator[tuple[str, Iterator[str]]]:
        source = _Peeked(stream, lambda error: self._note(name, error), is_packed=depth > 0)
        head = source.head if depth < _MAX_DEPTH else b""
        try:
            if unpack := next((own for magic, own in _COMPRESSED.items() if head.startswith(magic)), None):
                yield from self._unpack(name, unpack(source), depth + 1)
            elif head.startswith(_ZIP):
                with TemporaryFile() as copy:  # Its index is at its end.
                    copy.writelines(iter(lambda: source.read(CHUNK_BYTES), b""))
                    archive = zipfile.ZipFile(copy)
                    for entry in archive.infolist():
                        yield from self._unpack(entry.filename, archive.open(entry), depth + 1)
            elif head.startswith(_TAR, _TAR_AT):
                with tarfile.open(fileobj=source, mode="r|") as tar:  # type: ignore[call-overload]
                    for member in filter(tarfile.TarInfo.isfile, tar):
                        yield from self._unpack(member.name, tar.extractfile(member), depth + 1)
            else:
                yield name, _decode(iter(lambda: source.read(CHUNK_BYTES), b""))
        except _DAMAGE as error:
            self._note(name, error)

    def _note(self, name: str, error: Exception) -> None:
        self.damage.append(f"{name}: {error}" if name else str(error))


class _Peeked:
    """A stream whose first bytes have been looked at. One that is being unpacked ends where it is damaged."""

    def __init__(self, stream: Any, on_damage: Callable[[Exception], None], *, is_packed: bool) -> None:
        # read1, since read would drop what it had unpacked before the damage.
        self._read: Callable[[int], bytes] = stream.read1 if is_packed else stream.read
        self._on_damage, self._damage = on_damage, _DAMAGE if is_packed else ()
        self.head = b""
        while len(self.head) < tarfile.BLOCKSIZE and (more := self._more(tarfile.BLOCKSIZE - len(self.head))):
            self.head += more

    def read(self, size: int) -> bytes:
        taken, self.head = self.head[:size], self.head[size:]
        return taken + (self._more(size - len(taken)) if len(taken) < size else b"")

    def _more(self, size: int) -> bytes:
        try:
            return self._read(size)
        except self._damage as error:
            self._on_damage(error)
            self._read = lambda _: b""
            return b""


def _decode(chunks: Iterator[bytes]) -> Iterator[str]:
    first = next(chunks, b"")
    decoder = codecs.getincrementaldecoder(unicode_encoding(first))(errors="replace")
    yield decoder.decode(first)
    yield from map(decoder.decode, chunks)
    yield decoder.decode(b"", final=True)
