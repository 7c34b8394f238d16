"""Small WebDAV uploads into one collection."""

import dataclasses
import os
from collections.abc import Mapping
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from services.servers import Setup

from ..api import Api
from ..case import OURS, Case, Target
from ..data import small_files
from ..run import Run


def busy_seconds() -> float:
    user, nice, system, _, _, *interrupts = Path("/proc/stat").read_text().split()[1:8]
    return sum(map(int, [user, nice, system, *interrupts])) / os.sysconf("SC_CLK_TCK")


def upload(settings: Mapping[str, str], uuid: str, files: list[tuple[str, bytes]]) -> None:
    api = Api(settings)
    for name, content in files:
        api.request("PUT", f"{settings['KEEPFS_WEBDAV_URL']}/c={uuid}/{name}", content)


def uploads(run: Run, uploaders: int) -> None:
    """The CPU time is the whole machine's, which shows whether it is saturated."""
    files, uuid = small_files(3200), run.api.collection()
    shares = [list(files.items())[index::uploaders] for index in range(uploaders)]
    with ProcessPoolExecutor(uploaders) as pool:
        send = partial(upload, dict(run.settings), uuid)
        list(pool.map(send, [[]] * uploaders))
        with run.timed():
            before = busy_seconds()
            list(pool.map(send, shares))
            busy = busy_seconds() - before
    run.sample = run.sample and dataclasses.replace(run.sample, cpu_seconds=busy)
    run.api.check(uuid, files)


for count, who in [(1, "one uploader"), (16, "16 uploaders")]:
    servers = {OURS: Target(), Setup(postgres=True): Target()}
    title = f"WebDAV: 3,200 small files from {who}"
    Case(f"webdav-{count}", title, "webdav", servers, peer=False)(partial(uploads, uploaders=count))
