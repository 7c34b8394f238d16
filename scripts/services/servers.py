"""`keepfs serve`, with a PostgreSQL and an S3 server of its own if it is to use them."""

import contextlib
import os
import signal
import socket
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from .process import daemon, free_port, scratch

NOBODY = 65534


@dataclass(frozen=True)
class Setup:
    stock: bool = False
    postgres: bool = False
    s3: bool = False

    def __str__(self) -> str:
        database = "PostgreSQL" if self.postgres else "SQLite"
        blocks = "S3" if self.s3 else "a directory"
        return f"{database} and {blocks}" + (", with --stock" if self.stock else "")


@contextlib.contextmanager
def postgres() -> Iterator[str]:
    """Yields the URL of an empty database."""
    programs = max(Path("/usr/lib/postgresql").glob("*/bin/postgres")).parent
    # PostgreSQL refuses to run as root.
    user = NOBODY if os.geteuid() == 0 else None
    port = free_port()
    url = f"postgres://keepfs@127.0.0.1:{port}/postgres"
    with scratch() as data:
        os.chown(data, user or -1, -1)
        subprocess.run(
            [programs / "initdb", "--no-sync", "-Atrust", "-Ukeepfs", "-EUTF8", "--no-locale", data],
            user=user,
            cwd="/",
            check=True,
            stdout=subprocess.DEVNULL,
        )
        words = [str(programs / "postgres"), "-h127.0.0.1", "-k", "", f"-p{port}", f"-D{data}"]
        with daemon(words, {}, stop=signal.SIGQUIT, user=user) as server:
            server.wait_until(lambda: subprocess.call([programs / "pg_isready", "-qd", url]) == 0)
            yield url


@contextlib.contextmanager
def s3(bucket: str) -> Iterator[dict[str, str]]:
    """Yields the variables that lead a client to the bucket."""
    port = free_port()
    key, secret = "keepfs-test", "not-a-real-secret"

    def listens() -> bool:
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with scratch() as root:
        (root / bucket).mkdir()
        flags = ["--host=127.0.0.1", f"--port={port}", f"--access-key={key}", f"--secret-key={secret}"]
        with daemon(["s3s-fs", *flags, root], {}) as server:
            server.wait_until(listens)
            yield {
                "AWS_ENDPOINT": f"http://127.0.0.1:{port}",
                "AWS_ALLOW_HTTP": "true",
                "AWS_REGION": "us-east-1",
                "AWS_ACCESS_KEY_ID": key,
                "AWS_SECRET_ACCESS_KEY": secret,
            }


@contextlib.contextmanager
def serve(keepfs: Path, setup: Setup) -> Iterator[dict[str, str]]:
    """Yields the variables of the server's settings file."""
    with contextlib.ExitStack() as stack:
        home = stack.enter_context(scratch())
        settings = home / "settings.conf"
        flags = [f"--data={home}/store", "--listen=127.0.0.1:0", f"--settings={settings}"]
        variables = {}
        if setup.stock:
            flags.append("--stock")
        if setup.postgres:
            flags.append(f"--database={stack.enter_context(postgres())}")
        if setup.s3:
            flags.append("--blocks=s3://blocks")
            variables = stack.enter_context(s3("blocks"))
        stack.enter_context(daemon([keepfs, "serve", *flags], variables)).wait_until(settings.exists)
        yield dict(line.split("=", 1) for line in settings.read_text().splitlines())
