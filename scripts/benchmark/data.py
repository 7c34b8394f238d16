"""Fresh random data, and checks that it arrived."""

import hashlib
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
BLOCK = 64 * MIB


def require(holds: bool, what: str) -> None:
    if not holds:
        raise AssertionError(f"wrong result: {what}")


def md5(chunks: Iterable[bytes | memoryview]) -> str:
    digest = hashlib.md5()
    for chunk in chunks:
        digest.update(chunk)
    return digest.hexdigest()


class Large:
    """Random bytes of any length that take no time to produce. Each block is another window on
    one random pool, so no two are alike."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._pool = memoryview(os.urandom(BLOCK + MIB))

    def at(self, offset: int, length: int) -> memoryview:
        """The range must lie within one block."""
        block, start = divmod(offset, BLOCK)
        return self._pool[64 * block + start :][: min(length, self.size - offset)]

    def chunks(self, length: int = BLOCK) -> Iterator[memoryview]:
        return (self.at(offset, length) for offset in range(0, self.size, length))

    def write(self, path: Path, call: int = MIB) -> None:
        with path.open("wb", buffering=0) as file:
            for chunk in self.chunks(call):
                file.write(chunk)
            os.fsync(file)

    def check(self, path: Path) -> None:
        with path.open("rb") as file:
            same = all(file.read(MIB) == bytes(chunk) for chunk in self.chunks(MIB))
            require(same and not file.read(1), f"{path.name} differs")


def small_files(count: int, size: int = 4 * KIB, per_dir: int | None = None) -> dict[str, bytes]:
    def path(number: int) -> str:
        return (f"d{number // per_dir:05}/" if per_dir else "") + f"f{number:07}"

    return {path(number): os.urandom(size) for number in range(count)}


def write_tree(root: Path, files: Mapping[str, bytes]) -> Path:
    for folder in {(root / path).parent for path in files}:
        folder.mkdir(parents=True, exist_ok=True)
    for path, content in files.items():
        (root / path).write_bytes(content)
    return root


def read_through(path: Path, call: int = 128 * KIB) -> int:
    """Reads as `cat` does, and returns the size."""
    buffer, size = bytearray(call), 0
    with path.open("rb", buffering=0) as file:
        while length := file.readinto(buffer):
            size += length
    return size
