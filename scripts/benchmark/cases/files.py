"""Small files through a mount."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from services.servers import Setup

from ..case import OURS, STOCK, Case, Target, on_both
from ..data import GIB, MIB, read_through, require, small_files, write_tree
from ..latency import delayed
from ..run import Run


def speedups(ours: float, stock: float) -> dict[Setup, Target]:
    return {OURS: Target(ours), STOCK: Target(stock)}


@Case("read-small", "Read 2,000 files of 4 KiB", "main", on_both(Target(6)), Target())
def read_small(run: Run, per_dir: int | None = None) -> None:
    files = small_files(2000, per_dir=per_dir)
    with run.reading(run.api.collection(files)) as mount:
        paths, found = [os.fspath(mount.path / path) for path in files], []
        with run.timed(mount):
            for path in paths:
                descriptor = os.open(path, os.O_RDONLY)
                found.append(os.read(descriptor, 1 << 16))
                os.close(descriptor)
    require(found == list(files.values()), "a file differs")


@Case("read-tree", "Read 1,000 files of 1 MiB in order")
def read_tree(run: Run) -> None:
    files, run.memory = small_files(1000, MIB, per_dir=200), 3 * GIB
    with run.reading(run.api.collection(files)) as mount:
        with run.timed(mount):
            for path in files:
                read_through(mount.path / path)
        require(all((mount.path / path).read_bytes() == files[path] for path in files), "a file")


@Case("write-small", "Write 200 small files in turn", "main", speedups(20, 6), Target(3))
def write_small(run: Run, count: int = 200, threads: int = 1, write_back: bool = False) -> None:
    files, uuid = small_files(count), run.api.collection()
    write_back = write_back and not run.is_peer
    with run.writing(uuid, *["--write-back"] * write_back) as mount:
        with run.timed(mount), ThreadPoolExecutor(threads) as pool:
            list(pool.map(lambda name: (mount.path / name).write_bytes(files[name]), files))
            if write_back:
                run.command(run.keepfs, "sync", mount.path)
    run.api.check(uuid, files)


Case("write-threads", "Write 320 small files from 32 threads", "main", speedups(100, 25), Target())(
    partial(write_small, count=320, threads=32)
)
Case("write-back", "The 200 with `--write-back`, until stored", "main", speedups(100, 100), Target())(
    partial(write_small, write_back=True)
)


def unpack(run: Run, by_tar: bool) -> None:
    files, uuid = small_files(2000, per_dir=100), run.api.collection()
    tree, archive = write_tree(run.scratch / "tree", files), run.scratch / "tree.tar"
    run.command("tar", "-cf", archive, "-C", tree, *sorted(os.listdir(tree)))
    with run.writing(uuid) as mount, run.timed(mount):
        if by_tar:
            run.command("tar", "-xf", archive, "--no-same-owner", "-C", mount.path)
        else:
            run.command("cp", "-r", *tree.iterdir(), mount.path)
    run.api.check(uuid, files)


Case("cp-r", "`cp -r` of 2,000 small files", "main", speedups(15, 4))(partial(unpack, by_tar=False))
Case("tar-x", "`tar -x` of 2,000 small files", "main", speedups(15, 4))(partial(unpack, by_tar=True))
Case("write-small-sql", "Write 200 small files in turn", on={Setup(postgres=True, s3=True): Target()})(
    write_small
)


@Case("far-write", "Write 50 small files in turn, 20 ms away", on=on_both(Target()))
def far_write(run: Run) -> None:
    with delayed(run):
        write_small(run, count=50)


@Case("far-read", "Read 2,000 small files in 100 blocks, 20 ms away")
def far_read(run: Run) -> None:
    with delayed(run):
        read_small(run, per_dir=20)


@Case("local", "Write 200 small files with `--local`", peer=False)
def local(run: Run) -> None:
    files, store = small_files(200), run.scratch / "store"
    with run.mount("--local", store) as mount, run.timed(mount):
        write_tree(mount.path, files)
    with run.mount("--local", store) as mount:
        require({path.name: path.read_bytes() for path in mount.path.iterdir()} == files, "a file")
