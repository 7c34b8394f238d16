"""`keepfs cp` beside arv-put and arv-get, and an untar with write-back."""

import os
import re
import signal
import subprocess
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from services.process import daemon

from ..case import OURS, Case, Target
from ..data import GIB, Large, md5, require, small_files, write_tree
from ..run import Mount, Run

FILES, LARGE_FILES = 20_000, 4


def copying(name: str, title: str) -> Case:
    return Case(name, title, "staging", {OURS: Target(3)}, Target())


def put(run: Run, tree: Path, files: Mapping[str, bytes | Large]) -> None:
    # arv-put takes the contents of a folder whose name ends in a slash.
    with run.timed():
        if run.is_peer:
            uuid = run.command("arv-put", "--no-progress", f"{tree}/")
        else:
            uuid = run.command(run.keepfs, "cp", "--quiet", f"{tree}/.", "new:tree")
    uuid = uuid.strip()
    run.api.check(uuid, files)
    run.api.call("DELETE", f"collections/{uuid}")


def get(run: Run, uuid: str) -> Path:
    tree = run.scratch / "tree"
    tree.mkdir()
    with run.timed():
        if run.is_peer:
            run.command("arv-get", "--no-progress", f"{uuid}/", f"{tree}/")
        else:
            run.command(run.keepfs, "cp", "--quiet", f"keep:{uuid}", tree)
    return tree


@copying("put-large", "`keepfs cp` and arv-put: 4 files of 512 MiB")
def put_large(run: Run) -> None:
    files = {str(number): Large(2 * GIB // LARGE_FILES) for number in range(LARGE_FILES)}
    tree = run.scratch / "tree"
    tree.mkdir()
    for name, data in files.items():
        data.write(tree / name)
    put(run, tree, files)


@copying("put-small", "`keepfs cp` and arv-put: 20,000 files of 4 KiB")
def put_small(run: Run) -> None:
    files = small_files(FILES, per_dir=200)
    put(run, write_tree(run.scratch / "tree", files), files)


@copying("get-large", "`keepfs cp` and arv-get: 4 files of 512 MiB")
def get_large(run: Run) -> None:
    data = Large(2 * GIB)
    tree = get(run, run.api.large_collection(data, LARGE_FILES))
    found = ((tree / str(number)).read_bytes() for number in range(LARGE_FILES))
    require(md5(found) == md5(data.chunks()), "a file differs")


@copying("get-small", "`keepfs cp` and arv-get: 20,000 files of 4 KiB")
def get_small(run: Run) -> None:
    files = small_files(FILES, per_dir=200)
    tree = get(run, run.api.collection(files))
    require(all((tree / path).read_bytes() == files[path] for path in files), "a file differs")


def pack(run: Run, files: Mapping[str, bytes]) -> Path:
    tree, archive = write_tree(run.scratch / "tree", files), run.scratch / "tree.tar"
    run.command("tar", "-cf", archive, "-C", tree, *sorted(os.listdir(tree)))
    return archive


def unpack(run: Run, archive: Path, mount: Mount) -> None:
    run.command("tar", "-xf", archive, "--no-same-owner", "-C", mount.path)


@Case("untar-ceiling", "`tar -x` of 20,000 files into an empty FUSE filesystem", "staging", peer=False)
def untar_ceiling(run: Run) -> None:
    archive = pack(run, small_files(FILES, per_dir=200))
    program, path = run.scratch / "empty_fs", run.scratch / "mount"
    library = run.command("pkg-config", "--cflags", "--libs", "fuse3").split()
    run.command("cc", "-O2", "-o", program, Path(__file__).parents[1] / "empty_fs.c", *library)
    path.mkdir()
    with daemon([program, path], {}, stop=signal.SIGKILL) as process:
        try:
            process.wait_until(path.is_mount)
            mount = Mount(path, process)
            with run.timed(mount):
                unpack(run, archive, mount)
        finally:
            subprocess.run(["fusermount3", "-quz", path], check=False)


def requests_answered(run: Run) -> int:
    """By the server's own count, with those for blocks."""
    run.api.hang_up()
    metrics = run.api.request("GET", f"https://{run.settings['ARVADOS_API_HOST']}/metrics").decode()
    counts = re.findall(r'request_seconds_count\{area="(?!monitoring).*\} (\d+)', metrics)
    return sum(map(int, counts))


# The aim is met by either the time or the share of the ceiling.
UNTAR = Target(requests=100, seconds=FILES / 3000, scaled=("untar-ceiling", round(1 / 0.3, 1)))


@Case("untar", "The same with `--write-back`, until stored", "staging", {OURS: UNTAR}, peer=False)
def untar(run: Run) -> None:
    files, uuid = small_files(FILES, per_dir=200), run.api.collection()
    archive, before = pack(run, files), requests_answered(run)
    with run.writing(uuid, "--write-back") as mount, run.timed(mount):
        unpack(run, archive, mount)
        run.command(run.keepfs, "sync", mount.path)
    assert run.sample
    run.sample = replace(run.sample, requests=requests_answered(run) - before)
    run.api.check(uuid, files)


def job(run: Run, uuid: str, files: Mapping[str, bytes | Large]) -> None:
    """The job pipes its input to its output, so that every byte is read and written."""
    source, target, out = run.scratch / "in", run.scratch / "out", run.api.collection()
    script = 'tar -cf - -C "$0" . | tar -xf - --no-same-owner -C "$1"'
    mounts = ["--in", f"{source}={uuid}", "--out", f"{target}={out}"]
    with run.timed():
        run.command(run.keepfs, "run", *mounts, "--", "sh", "-c", script, source, target)
    run.api.check(out, files)


@Case("run-small", "`keepfs run`: a job copies 20,000 files of 4 KiB", "staging", peer=False)
def run_small(run: Run) -> None:
    files = small_files(FILES, per_dir=200)
    job(run, run.api.collection(files), files)


@Case("run-large", "`keepfs run`: a job copies 1 GiB", "staging", peer=False)
def run_large(run: Run) -> None:
    data, run.memory = Large(GIB), 2 * GIB
    job(run, run.api.large_collection(data), {"0": data})


@Case("warm", "`keepfs warm` of 2 GiB", "staging", peer=False)
def warm(run: Run) -> None:
    data = Large(2 * GIB)
    uuid = run.api.large_collection(data)
    with run.timed():
        run.command(run.keepfs, "warm", f"keep:{uuid}")
    with run.reading(uuid) as mount:
        data.check(mount.path / "0")
        require(mount.status()["blocks"]["gets"] == 0, "a block was not in the cache")
