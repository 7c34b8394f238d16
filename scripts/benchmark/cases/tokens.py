"""What tokens cost when nothing is contended, and what they save when all is."""

import contextlib
import errno
import fcntl
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from ..case import OURS, Case, Target
from ..data import require, small_files
from ..run import Run

CLIENTS = 144
HEADING = b"entries\n"


def apart(run: Run, mode: str) -> None:
    files, uuid = small_files(1000), run.api.collection()
    with contextlib.ExitStack() as stack:
        flag = f"--conditional-put-mode={mode}"
        mounts = [stack.enter_context(run.writing(uuid, flag)) for _ in range(2)]

        def write(index: int) -> None:
            for name in list(files)[index::2]:
                (mounts[index].path / name).write_bytes(files[name])

        with run.timed(mounts[0]), ThreadPoolExecutor(2) as pool:
            list(pool.map(write, range(2)))
    run.api.check(uuid, files)


for name, mode, target in [
    ("tokens-none", "api_only", Target()),
    ("tokens-default", "prefer_token", Target(scaled=("tokens-none", 1.05))),
    ("tokens-always", "mandate_token", Target()),
]:
    title = f"Two mounts write 500 files each, `{mode}`"
    Case(name, title, "tokens", {OURS: target}, peer=False)(partial(apart, mode=mode))


def rewrite(path: Path, entry: bytes, is_locked: bool) -> None:
    descriptor = os.open(path, os.O_RDWR)
    try:
        if is_locked:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        os.pwrite(descriptor, os.read(descriptor, 1 << 16) + entry, 0)
    finally:
        os.close(descriptor)


def append(path: Path, entry: bytes) -> None:
    with path.open("ab") as file:
        file.write(entry)


def retry(path: Path, entry: bytes) -> None:
    while True:
        try:
            return rewrite(path, entry, is_locked=False)
        except OSError as error:
            if error.errno != errno.ESTALE:
                raise


def crowd(run: Run, add: Callable[[Path, bytes], None], flags: tuple[str, ...] = ()) -> None:
    """Each client has a mount of its own, as it would on its own host."""
    entries = [b"%d\n" % number for number in range(CLIENTS)]
    uuid = run.api.collection({"entries": HEADING})
    with contextlib.ExitStack() as stack:
        flags += ("--disable-event-listening",)
        mounts = [stack.enter_context(run.writing(uuid, *flags)) for _ in entries]
        paths = [mount.path / "entries" for mount in mounts]
        require(all(path.read_bytes() == HEADING for path in paths), "a mount reads it wrongly")
        with run.timed(mounts[0]), ThreadPoolExecutor(CLIENTS) as pool:
            list(pool.map(add, paths, entries))
    with run.reading(uuid) as mount:
        require(os.listdir(mount.path) == ["entries"], "there are conflict copies")
        stored = (mount.path / "entries").read_bytes().splitlines(keepends=True)
    require(sorted(stored) == sorted([HEADING, *entries]), "an entry is missing or doubled")


Case("crowd-retry", "144 clients edit one file: check and retry", "tokens", peer=False)(
    partial(crowd, add=retry, flags=("--conditional-put-mode=api_only", "--on-conflict=reject"))
)
SOONER = {OURS: Target(scaled=("crowd-retry", 0.25))}
Case("crowd-flock", "The same under `flock`", "tokens", SOONER, peer=False)(
    partial(crowd, add=partial(rewrite, is_locked=True))
)
Case("crowd-append", "The same by appending", "tokens", SOONER, peer=False)(
    partial(crowd, add=append)
)
