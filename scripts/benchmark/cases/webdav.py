"""The server through WebDAV."""

import dataclasses
import os
from functools import partial
from pathlib import Path

from services.servers import Setup

from ..case import OURS, Case, Target
from ..data import GIB, Large, require, small_files, write_tree
from ..run import Run


def busy_seconds() -> float:
    user, nice, system, _, _, *interrupts = Path("/proc/stat").read_text().split()[1:8]
    return sum(map(int, [user, nice, system, *interrupts])) / os.sysconf("SC_CLK_TCK")


def curl(run: Run, uuid: str, path: str, *flags: str | Path) -> str:
    headers = run.scratch / "headers"
    headers.write_text(f"Authorization: Bearer {run.settings['ARVADOS_API_TOKEN']}\nExpect:\n")
    url = f"{run.settings['KEEPFS_WEBDAV_URL']}/c={uuid}/{path}"
    return run.command("curl", "--silent", "--fail", "--insecure", f"-H@{headers}", *flags, url)


def uploads(run: Run, uploaders: int) -> None:
    """The CPU time is the whole machine's, which shows whether it is saturated."""
    files, uuid = small_files(6400), run.api.collection()
    all_files = write_tree(run.scratch / "tree", files) / "f[0000000-0006399]"
    at_once = ["--parallel", "--parallel-immediate", "--parallel-max", str(uploaders)]
    with run.timed():
        before = busy_seconds()
        curl(run, uuid, "", *at_once, "--upload-file", all_files)
        busy = busy_seconds() - before
    run.sample = run.sample and dataclasses.replace(run.sample, cpu_seconds=busy)
    run.api.check(uuid, files)


for count, who, target in [
    (1, "one uploader", Target()),
    (16, "16 uploaders", Target(outruns=("webdav-1", 4))),
]:
    servers = {OURS: target, Setup(postgres=True): target}
    title = f"WebDAV: 6,400 small files from {who}"
    Case(f"webdav-{count}", title, "webdav", servers, peer=False)(partial(uploads, uploaders=count))


@Case("webdav-put", "WebDAV: upload 1 GiB with curl", "webdav", peer=False)
def put_large(run: Run) -> None:
    data, uuid = Large(GIB), run.api.collection()
    data.write(run.scratch / "0")
    with run.timed():
        curl(run, uuid, "0", "--upload-file", run.scratch / "0")
    run.api.check(uuid, {"0": data})


@Case("webdav-get", "WebDAV: download it", "webdav", peer=False)
def get_large(run: Run) -> None:
    data = Large(GIB)
    uuid = run.api.large_collection(data)
    with run.timed():
        curl(run, uuid, "0", "--output", os.devnull)
    curl(run, uuid, "0", "--output", run.scratch / "0")
    data.check(run.scratch / "0")


@Case("webdav-list", "WebDAV: list a directory of 100,000", "webdav", peer=False)
def list_large(run: Run) -> None:
    uuid = run.api.collection(small_files(100_000, 10))
    with run.timed():
        listing = curl(run, uuid, "", "-XPROPFIND", "-HDepth: 1")
    require(listing.count(f"{uuid}/f") == 100_000, "the listing differs")
