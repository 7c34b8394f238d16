"""Times keepfs and arv-mount in turn on one server, on fresh random data with empty caches.

Checks each result, and prints medians of wall time, the daemon's CPU time and its peak memory.
"""

import argparse
import contextlib
import fnmatch
import os
import signal
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

from services.process import scratch
from services.servers import Setup, serve

from .api import Api
from .case import Case, Target, Work, all_cases
from .report import HEADER, Result, chart, median
from .run import Run, Sample


def label(setup: Setup) -> str:
    extras = {"--stock": setup.stock, "PostgreSQL": setup.postgres, "S3": setup.s3}
    return ", ".join(name for name, is_on in extras.items() if is_on) or "keepfs"


def read_settings(path: Path) -> dict[str, str]:
    lines = (line.strip() for line in path.read_text(encoding="utf-8-sig").splitlines())
    pairs = (line.split("=", 1) for line in lines if "=" in line and not line.startswith("#"))
    return {key.strip(): value.strip() for key, value in pairs}


def sample(
    work: Work, keepfs: Path, settings: Mapping[str, str], peer_limit: float | None = None
) -> Sample:
    """With a limit, it is arv-mount's turn."""
    with scratch() as home:
        run = Run(keepfs, peer_limit is not None, settings, Api(settings), home, peer_limit)
        try:
            work(run)
        except (OSError, RuntimeError):
            if not (run.sample and run.sample.is_unfinished):
                raise
        run.api.trash_created()
    if run.sample is None:
        raise RuntimeError("the case timed nothing")
    return run.sample


def measure(case: Case, work: Work, keepfs: Path, args: argparse.Namespace) -> Iterator[Result]:
    servers: list[tuple[str, Setup | None, Target]]
    if args.cluster:
        servers = [("Arvados", None, case.cluster)] if case.cluster else []
    else:
        servers = [(label(setup), setup, target) for setup, target in case.on.items()]
    for server, setup, target in servers:
        if args.server and server != args.server:
            continue
        ours: list[Sample] = []
        peer: list[Sample] = []
        for _ in range(args.runs):
            # A server for each round, or its store would outgrow the disk.
            with (
                serve(keepfs, setup) if setup else contextlib.nullcontext(read_settings(args.cluster))
            ) as settings:
                ours.append(sample(work, keepfs, settings))
                if case.peer and not args.alone and not (peer and peer[0].is_unfinished):
                    peer.append(sample(work, keepfs, settings, args.peer_limit))
        yield Result(case, server, target, median(ours), median(peer) if peer else None)


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    option = parser.add_argument
    option("rows", nargs="*", default=["main"], help="cases, groups or patterns (default: main)")
    option("--list", action="store_true", help="name the cases and their groups")
    option("--runs", type=int, default=3, help="how many runs make a median (default: 3)")
    option("--server", help='only the rows on this server, such as "keepfs" or --server=--stock')
    option("--alone", action="store_true", help="leave arv-mount out")
    limit_help = "stop arv-mount after this long, and give a least speed-up (default: 90)"
    option("--peer-limit", type=float, default=90, metavar="SECONDS", help=limit_help)
    option("--cluster", type=Path, metavar="SETTINGS", help="use the cluster that this file names")
    option("--chart", type=Path, metavar="SVG", help="draw the speed-ups")
    args = parser.parse_args()
    if args.runs < 1:
        parser.error("--runs must be at least 1")

    def matches(case: Case, pattern: str) -> bool:
        return fnmatch.fnmatchcase(case.name, pattern) or case.group == pattern

    cases = all_cases()
    if args.list:
        for case, _ in cases:
            print(f"{case.name:24} {case.group:8} {case.title}")
        return 0
    for pattern in args.rows:
        if not any(matches(case, pattern) for case, _ in cases):
            parser.error(f"no case is named {pattern!r}; --list names them")

    # So that servers and mounts are taken down.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    print(HEADER, flush=True)
    keepfs = Path(os.environ["KEEPFS"]).resolve()
    results: list[Result] = []
    for case, work in cases:
        if any(matches(case, pattern) for pattern in args.rows):
            for result in measure(case, work, keepfs, args):
                print(result.row(results), flush=True)
                results.append(result)
    if not results:
        parser.error("none of these cases runs on that server")
    if args.chart:
        if not any(result.peer for result in results):
            parser.error("--chart needs rows in which arv-mount takes part")
        args.chart.write_text(chart(results))
    return 0


if __name__ == "__main__":
    sys.exit(main())
