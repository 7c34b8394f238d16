"""Large files through a mount."""

import dataclasses
import os
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

from services.servers import Setup

from ..case import OURS, Case, Target, on_both
from ..data import BLOCK, GIB, KIB, MIB, Large, read_through, require
from ..run import Run


def write(run: Run, size: int = GIB, call: int = MIB) -> None:
    data, uuid, run.memory = Large(size), run.api.collection(), GIB
    with run.writing(uuid) as mount, run.timed(mount):
        data.write(mount.path / "0", call)
    run.api.check(uuid, {"0": data})


def read(run: Run, size: int = GIB, again: bool = False) -> None:
    data, run.memory = Large(size), 0 if again else size + 2 * GIB
    with run.reading(run.api.large_collection(data)) as mount:
        if again:
            read_through(mount.path / "0")
        with run.timed(mount):
            read_through(mount.path / "0")
        data.check(mount.path / "0")


def main_case(name: str, title: str, target: Target) -> Case:
    return Case(name, title, "main", on_both(target), cluster=Target())


main_case("write", "Write 1 GiB and fsync", Target(3, cpu_share=1 / 4, memory_mib=640))(write)
main_case("write-4k", "The same in 4 KiB calls", Target(2))(partial(write, call=4 * KIB))
main_case("read", "Read 1 GiB cold", Target(3, cpu_share=1 / 3, memory_mib=640))(read)
main_case("reread", "Read it again", Target(6))(partial(read, again=True))


@main_case("random-read", "2,000 random 64 KiB reads, cold", Target(4.5))
def random_read(run: Run) -> None:
    data, size, run.memory = Large(GIB), 64 * KIB, 2 * GIB
    offsets = [random.randrange(GIB // size) * size for _ in range(2000)]
    with run.reading(run.api.large_collection(data)) as mount:
        with run.timed(mount), (mount.path / "0").open("rb") as file:
            found = [os.pread(file.fileno(), size, offset) for offset in offsets]
    require(found == [bytes(data.at(offset, size)) for offset in offsets], "a read differs")


for _name, _work in (("write", write), ("read", read)):
    _bounded = {OURS: Target(memory_mib=512, scaled=(_name, 10))}
    _title = _name.capitalize()
    Case(f"{_name}-10g", f"{_title} 10 GiB", "huge", _bounded, peer=False)(
        partial(_work, size=10 * GIB)
    )
    Case(f"{_name}-s3", f"{_title} 1 GiB", on={Setup(postgres=True, s3=True): Target()})(_work)


@Case("local-write", "Write 1 GiB with `--local`", peer=False)
def local_write(run: Run, times_reading: bool = False) -> None:
    data, store, run.memory = Large(GIB), run.scratch / "store", 2 * GIB
    with run.mount("--local", store) as mount, run.timed(mount):
        data.write(mount.path / "0")
    with run.mount("--local", store) as mount:
        if times_reading:
            with run.timed(mount):
                read_through(mount.path / "0")
        data.check(mount.path / "0")


Case("local-read", "Read it cold", peer=False)(partial(local_write, times_reading=True))


@Case(
    "read-in-step",
    "Read 100 files of 128 MiB in step, in 256 MiB",
    "huge",
    {OURS: Target(fetched=1.2)},
    peer=False,
)
def read_in_step(run: Run) -> None:
    size = 2 * BLOCK
    data = Large(100 * size)
    uuid = run.api.large_collection(data, files=100)
    with run.reading(uuid, "--memory", "256MiB") as mount, ExitStack() as stack:
        files = [stack.enter_context((mount.path / str(n)).open("rb")) for n in range(100)]
        with run.timed(mount):
            for offset in range(0, size, MIB):
                for number, file in enumerate(files):
                    expected = bytes(data.at(number * size + offset, MIB))
                    require(file.read(MIB) == expected, "a read differs")
        fetched = mount.status()["blocks"]["bytes_received"] / data.size
    run.sample = run.sample and dataclasses.replace(run.sample, fetched=fetched)


@Case("write-100", "Write 100 files of 16 MiB at once", on=on_both(Target()))
def write_at_once(run: Run) -> None:
    files = {str(number): os.urandom(16 * MIB) for number in range(100)}
    uuid = run.api.collection()

    def write_one(name: str) -> None:
        with (mount.path / name).open("wb", buffering=0) as file:
            for offset in range(0, 16 * MIB, 128 * KIB):
                file.write(memoryview(files[name])[offset : offset + 128 * KIB])

    with run.writing(uuid) as mount, run.timed(mount), ThreadPoolExecutor(100) as pool:
        list(pool.map(write_one, files))
    run.api.check(uuid, files)


def overwrite(run: Run, count: int) -> None:
    size = 4 * KIB
    block = run.api.put_block(os.urandom(BLOCK))
    uuid = run.api.create("collection", manifest_text=f". {f'{block} ' * 160}0:{10 * GIB}:0\n")
    writes = {page * size: os.urandom(size) for page in random.sample(range(10 * GIB // size), count)}
    with run.writing(uuid) as mount, run.timed(mount), (mount.path / "0").open("r+b") as file:
        for offset, content in writes.items():
            os.pwrite(file.fileno(), content, offset)
    with run.reading(uuid) as mount, (mount.path / "0").open("rb") as file:
        require(os.fstat(file.fileno()).st_size == 10 * GIB, "the size changed")
        for offset in random.sample(list(writes), 1000):
            require(os.pread(file.fileno(), size, offset) == writes[offset], "a write is missing")


def append(run: Run, count: int) -> None:
    lines, uuid = [os.urandom(100) for _ in range(count)], run.api.collection()
    with run.writing(uuid) as mount, run.timed(mount):
        with (mount.path / "log").open("ab", buffering=0) as file:
            for line in lines:
                file.write(line)
    run.api.check(uuid, {"log": b"".join(lines)})


Case("overwrite", "2,000 random 4 KiB overwrites in 10 GiB")(partial(overwrite, count=2000))
Case("overwrite-20k", "20,000 of them", on={OURS: Target(scaled=("overwrite", 10))}, peer=False)(
    partial(overwrite, count=20_000)
)
Case("append", "10,000 appends of 100 bytes")(partial(append, count=10_000))
Case("append-100k", "100,000 of them", on={OURS: Target(scaled=("append", 10))})(
    partial(append, count=100_000)
)
