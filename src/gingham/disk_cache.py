"""Files by key, such as compiled kernels. The cache is disposable: a failure costs only time."""

import contextlib
import hashlib
import mmap
import os
import tempfile
from pathlib import Path

MAX_BYTES = 256 << 20
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_WRITABLE_BY_OTHERS = 0o022


class DiskCache:
    def __init__(
        self, root: Path | None, max_bytes: int = MAX_BYTES, kind: str = "kernels"
    ) -> None:
        self._directory = root and _private_directory(root / kind)
        self._max_bytes = max_bytes
        # A process trims at its first write, and again after every eighth of the limit.
        self._bytes_until_trim = 0

    def read(self, key: str) -> bytes | None:
        found = self.mapped(key)
        return None if found is None else bytes(found)

    def mapped(self, key: str) -> memoryview | None:
        """The contents with no copy. Writing to them leaves the file as it is."""
        if self._directory is None:
            return None
        try:
            with (self._directory / key).open("rb") as file:
                whole = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
        except (OSError, ValueError):
            return None
        binary = whole[_CHECKSUM_BYTES:]
        return binary if whole[:_CHECKSUM_BYTES] == _checksum(key, binary) else None

    def write(self, key: str, binary: bytes) -> None:
        if self._directory is None:
            return
        with contextlib.suppress(OSError):
            # Renaming a whole file into place lets processes share the cache with no lock.
            with tempfile.NamedTemporaryFile(dir=self._directory, delete=False) as file:
                file.writelines([_checksum(key, binary), binary])
            Path(file.name).replace(self._directory / key)
        self._bytes_until_trim -= len(binary)
        if self._bytes_until_trim < 0:
            self._bytes_until_trim = self._max_bytes // 8
            with contextlib.suppress(OSError):
                self._trim(self._directory)

    def _trim(self, directory: Path) -> None:
        files = [(entry.stat(), entry.path) for entry in os.scandir(directory) if entry.is_file()]
        kept = 0
        for status, path in sorted(files, key=lambda file: -file[0].st_mtime):
            kept += status.st_size
            if kept > self._max_bytes:
                Path(path).unlink(missing_ok=True)


def _checksum(key: str, binary: bytes | memoryview) -> bytes:
    digest = hashlib.sha256(key.encode())
    digest.update(binary)
    return digest.digest()


def _private_directory(path: Path) -> Path | None:
    """Make the directory. None if others may write there, since its files are run as code."""
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = path.stat()
    except OSError:
        return None
    if hasattr(os, "getuid") and (
        status.st_uid != os.getuid() or status.st_mode & _WRITABLE_BY_OTHERS
    ):
        return None
    return path
