"""The server alone, through a plain client."""

import base64
import os
from functools import partial

from services.servers import Setup

from ..case import OURS, Case, Target, Work
from ..data import md5, require, small_files
from ..run import Run

COMMITS = 1000
DATABASES = (OURS, Setup(postgres=True))


def commits(run: Run, files: int) -> None:
    """Each is what a mount sends for one new file of 1 KiB."""
    present = small_files(files, 10, per_dir=1000)
    path = f"collections/{run.api.collection(present)}"
    folders = sorted({os.path.dirname(name) for name in present})[::100] or ["folder"]
    version = 1
    with run.timed():
        for number in range(COMMITS):
            content, target = os.urandom(1024), f"/{folders[number % len(folders)]}/new{number}"
            request = {
                "collection": {"manifest_text": f". {md5([content])}+1024 0:1024:f\n"},
                "blocks": [base64.b64encode(content).decode()],
                "replace_files": {target: "manifest_text/f"},
                "preconditions": [{target: "absent"}],
                "idempotency_key": os.urandom(16).hex(),
                "changes_since": version,
                "select": ["uuid"],
            }
            version = int(run.api.call("PUT", path, request)["changes"].split()[1])
    count = run.api.call("GET", f"{path}?select=file_count")["file_count"]
    require(count == files + COMMITS, f"the collection holds {count} files")


def manifest(run: Run, files: int) -> None:
    """What a plain client does to copy a collection."""
    original = run.api.collection(small_files(files, 10, per_dir=1000))
    with run.timed():
        text = run.api.call("GET", f"collections/{original}")["manifest_text"]
        copy = run.api.create("collection", manifest_text=text)
    require(run.api.hash_of(copy) == run.api.hash_of(original), "the copy differs")


def add(name: str, title: str, work: Work, target: Target = Target()) -> None:
    Case(name, title, "server", dict.fromkeys(DATABASES, target), peer=False)(work)


LARGE = "The same with 1,000,000 files"
add("commit", "1,000 commits in turn into an empty collection", partial(commits, files=0))
add("commit-1m", LARGE, partial(commits, files=1_000_000), Target(scaled=("commit", 2)))
add("manifest", "Copy 100,000 files by their manifest", partial(manifest, files=100_000))
add("manifest-1m", LARGE, partial(manifest, files=1_000_000), Target(scaled=("manifest", 10)))
