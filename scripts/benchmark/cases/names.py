"""Large trees and long listings."""

import os
from functools import partial

from ..case import OURS, Case, Target, on_both
from ..data import require, small_files
from ..run import Run


def find(run: Run, count: int, per_dir: int | None = 1000) -> None:
    collection = run.api.hash_of(run.api.collection(small_files(count, 10, per_dir)))
    run.memory = 2000 * count
    with run.timed_mount("--collection", collection) as mount:
        found = run.command("find", mount.path, "-type", "f", "-size", "10c", "-printf", ".")
    require(len(found) == count, f"find saw {len(found)} files")


Case(
    "find",
    "Mount by hash and `find -size` 100,000 files",
    "main",
    on_both(Target(8, memory_share=1 / 2)),
    Target(),
)(partial(find, count=100_000))
Case(
    "find-1m",
    "The same with 1,000,000 files",
    "huge",
    {OURS: Target(memory_mib=400, scaled=("find", 12))},
    peer=False,
)(partial(find, count=1_000_000))
Case("one-dir", "`find -size` in one directory of 100,000")(partial(find, count=100_000, per_dir=None))


@Case("start", "Start to first listing", "main", on_both(Target(14)), Target())
def start(run: Run) -> None:
    files = small_files(10)
    with run.timed_mount("--collection", run.api.collection(files)) as mount:
        names = os.listdir(mount.path)
    require(sorted(names) == sorted(files), "the listing differs")


def remove(run: Run, count: int) -> None:
    uuid = run.api.collection(small_files(count, 10, per_dir=100))
    with run.writing(uuid) as mount, run.timed(mount):
        run.command("rm", "-r", *mount.path.iterdir())
    run.api.check(uuid, {})


Case("rm", "`rm -r` of 1,000 files")(partial(remove, count=1000))
Case("rm-10k", "`rm -r` of 10,000 files", on={OURS: Target(scaled=("rm", 10))}, peer=False)(
    partial(remove, count=10_000)
)


@Case("project", "List a project of 10,000 collections")
def project(run: Run) -> None:
    uuid = run.api.create("group", group_class="project", name=os.urandom(8).hex())
    names = [f"c{number:05}" for number in range(10_000)]
    for name in names:
        run.api.create("collection", owner_uuid=uuid, name=name)
    with run.timed_mount("--project", uuid) as mount:
        found = os.listdir(mount.path)
    require(sorted(found) == names, "the listing differs")
