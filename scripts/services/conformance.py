"""Replays requests recorded from a real Arvados cluster against each setup of `keepfs serve`."""

import argparse
import itertools
import subprocess
import sys
from pathlib import Path

from .process import environment
from .servers import Setup, serve


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("keepfs", type=Path, help="the binary")
    parser.add_argument("recording", type=Path, help="the directory of replay.py and its cases")
    args = parser.parse_args()
    cases = sorted(args.recording.glob("*.jsonl"))
    if not cases:
        parser.error(f"{args.recording} holds no cases")

    failed = False
    for choices in itertools.product((False, True), repeat=3):
        setup = Setup(*choices)
        print(f"Conformance on {setup}", flush=True)
        with serve(args.keepfs.resolve(), setup) as settings:
            replay = [sys.executable, args.recording / "replay.py", *cases]
            failed |= subprocess.call(replay, env=environment(settings)) != 0
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
