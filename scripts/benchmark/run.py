"""One run of one case by one client."""

import contextlib
import json
import mmap
import os
import resource
import signal
import subprocess
import threading
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from services.process import Daemon, daemon, environment

from .api import Api


@dataclass(frozen=True)
class Sample:
    seconds: float
    cpu_seconds: float
    peak_mib: float
    # Counted only by the cases that set them.
    requests: float = 0
    # The bytes that it fetched over those that it read.
    fetched: float = 0
    # The work was stopped, and would have taken longer.
    is_unfinished: bool = False


def _cpu_seconds(pid: int | None) -> float:
    if pid is None:
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def _peak_mib(pid: int) -> float:
    return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) / 1024


@dataclass
class Mount:
    path: Path
    process: Daemon

    def status(self) -> Any:
        """Only keepfs has one."""
        return json.loads((self.path / ".keepfs#status").read_text())


@dataclass
class Run:
    keepfs: Path
    # Whether this is arv-mount's turn.
    is_peer: bool
    settings: Mapping[str, str]
    api: Api
    # An empty folder, which is also the client's home and so holds its cache.
    scratch: Path
    # After so many seconds of timed work, the mount is killed.
    time_limit: float | None = None
    # About how many bytes of memory the work takes, with the kernel's caches, if that is much.
    memory: int = 0
    sample: Sample | None = None

    def variables(self) -> dict[str, str]:
        return {**self.settings, "HOME": str(self.scratch)}

    def command(self, *words: str | Path) -> str:
        """Runs a program to its end, and returns what it prints."""
        done = subprocess.run(words, env=environment(self.variables()), capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"{words[0]} failed: {done.stderr[-2000:]}")
        return done.stdout

    @contextlib.contextmanager
    def mount(self, *flags: str | Path) -> Iterator[Mount]:
        """Mounts with the client whose turn it is."""
        path = self.scratch / f"mount-{time.monotonic_ns()}"
        path.mkdir()
        program: list[str | Path] = ["arv-mount"] if self.is_peer else [self.keepfs, "mount"]
        words = [*program, "--foreground", *flags, path]
        with daemon(words, self.variables(), stop=signal.SIGKILL) as process:
            try:
                process.wait_until(path.is_mount)
                yield Mount(path, process)
            finally:
                subprocess.run(["fusermount3", "-quz", path], check=False)
            try:
                process.child.wait(timeout=30 if self.is_peer else 600)
            except subprocess.TimeoutExpired:
                # arv-mount does not always exit. What it has not stored by then fails the check.
                if not self.is_peer:
                    raise

    def reading(self, collection: str, *flags: str) -> contextlib.AbstractContextManager[Mount]:
        return self.mount("--collection", collection, *flags)

    def writing(self, collection: str, *flags: str) -> contextlib.AbstractContextManager[Mount]:
        return self.reading(collection, "--read-write", *flags)

    @contextlib.contextmanager
    def timed(self, mount: Mount | None = None) -> Iterator[None]:
        """Measures the mount's daemon. Without one it counts the CPU time of the programs that run
        and end meanwhile, and no memory."""
        pid = mount.process.child.pid if mount else None
        self._settle()
        cpu, start = _cpu_seconds(pid), time.perf_counter()
        with self._limited(mount):
            yield
        seconds = time.perf_counter() - start
        self.sample = Sample(seconds, _cpu_seconds(pid) - cpu, _peak_mib(pid) if pid else 0)

    @contextlib.contextmanager
    def timed_mount(self, *flags: str | Path) -> Iterator[Mount]:
        """As `timed`, with the start of the daemon included."""
        self._settle()
        start = time.perf_counter()
        with self.mount(*flags) as mount, self._limited(mount):
            yield mount
            seconds, pid = time.perf_counter() - start, mount.process.child.pid
            self.sample = Sample(seconds, _cpu_seconds(pid), _peak_mib(pid))

    @contextlib.contextmanager
    def _limited(self, mount: Mount | None) -> Iterator[None]:
        if mount is None or self.time_limit is None:
            yield
            return

        def stop(seconds: float) -> None:
            self.sample = Sample(seconds, 0, 0, is_unfinished=True)
            mount.process.child.kill()

        timer = threading.Timer(self.time_limit, stop, [self.time_limit])
        timer.start()
        try:
            yield
        finally:
            timer.cancel()

    def _settle(self) -> None:
        """What the preparation wrote must not reach the disk on the clock."""
        self.api.hang_up()
        subprocess.run(["sync", "--file-system", self.scratch], check=True)
        if self.memory:
            # A hypervisor takes idle memory away. Whichever client came first would pay for its return.
            mmap.mmap(-1, self.memory, mmap.MAP_PRIVATE | mmap.MAP_POPULATE).close()
