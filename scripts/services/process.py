"""Child processes that last as long as a `with` block."""

import contextlib
import os
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

Words = Sequence[str | Path]


@contextlib.contextmanager
def scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="keepfs-") as path:
        yield Path(path).resolve()


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def environment(settings: Mapping[str, str]) -> dict[str, str]:
    """Of the caller's own variables, only those that find programs and certificates."""
    kept = {name: os.environ[name] for name in ("PATH", "SSL_CERT_FILE") if name in os.environ}
    return {**kept, "LANG": "C.UTF-8", "HOME": "/nonexistent", **settings}


@dataclass
class Daemon:
    child: subprocess.Popen[bytes]
    log: Path

    def wait_until(self, is_ready: Callable[[], bool]) -> None:
        deadline = time.monotonic() + 300
        while not is_ready():
            if self.child.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"{self.child.args!r} did not start:\n{self.log.read_text()}")
            time.sleep(0.001)


@contextlib.contextmanager
def daemon(
    words: Words,
    settings: Mapping[str, str],
    stop: signal.Signals = signal.SIGKILL,
    user: int | None = None,
) -> Iterator[Daemon]:
    with tempfile.NamedTemporaryFile(prefix="keepfs-log-") as log:
        child = subprocess.Popen(
            words,
            env=environment(settings),
            cwd="/",
            user=user,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
        )
        try:
            yield Daemon(child, Path(log.name))
        finally:
            child.send_signal(stop)
            child.wait()
