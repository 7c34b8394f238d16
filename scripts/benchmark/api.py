"""A plain Arvados client, which prepares collections and checks them apart from any mount."""

import functools
import http.client
import json
import ssl
import urllib.parse
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import accumulate
from typing import Any

from .data import BLOCK, Large, md5, require

Extent = tuple[str, int, int]


class Api:
    def __init__(self, settings: Mapping[str, str]) -> None:
        self._url = f"https://{settings['ARVADOS_API_HOST']}/arvados/v1"
        self._token = settings["ARVADOS_API_TOKEN"]
        self._tls = ssl.create_default_context()
        if settings.get("ARVADOS_API_HOST_INSECURE", "").lower() in ("1", "true", "yes"):
            self._tls.check_hostname, self._tls.verify_mode = False, ssl.CERT_NONE
        self._connections: dict[str, http.client.HTTPConnection] = {}
        self._created: list[str] = []
        keep = self.call("GET", "keep_services/accessible")["items"][0]
        scheme = "https" if keep["service_ssl_flag"] else "http"
        self.keep_url = f"{scheme}://{keep['service_host']}:{keep['service_port']}"

    def request(self, method: str, url: str, body: bytes | memoryview | None = None) -> bytes:
        parts = urllib.parse.urlsplit(url)
        if parts.netloc not in self._connections:
            self._connections[parts.netloc] = (
                http.client.HTTPSConnection(parts.netloc, context=self._tls)
                if parts.scheme == "https"
                else http.client.HTTPConnection(parts.netloc)
            )
        connection = self._connections[parts.netloc]
        headers = {"Authorization": f"Bearer {self._token}", "Content-Type": "application/json"}
        connection.request(method, url.split(parts.netloc, 1)[1], body, headers)
        reply = connection.getresponse()
        content = reply.read()
        if reply.status >= 300:
            raise RuntimeError(f"{method} gave {reply.status}: {content[:200]!r}")
        return content

    def hang_up(self) -> None:
        """Call it before a pause, in which a server might close the connections."""
        while self._connections:
            self._connections.popitem()[1].close()

    def call(self, method: str, path: str, body: object = None) -> Any:
        encoded = None if body is None else json.dumps(body).encode()
        return json.loads(self.request(method, f"{self._url}/{path}", encoded))

    def put_block(self, block: bytes | memoryview) -> str:
        return self.request("PUT", f"{self.keep_url}/{md5([block])}", block).decode().strip()

    def create(self, kind: str, **attributes: object) -> str:
        """Returns the uuid of a new "collection" or "group"."""
        uuid: str = self.call("POST", f"{kind}s", {kind: attributes, "select": ["uuid"]})["uuid"]
        if "owner_uuid" not in attributes:
            self._created.append(f"{kind}s/{uuid}")
        return uuid

    def trash_created(self) -> None:
        self.hang_up()
        while self._created:
            self.call("DELETE", self._created.pop())

    def collection(self, files: Mapping[str, bytes] | None = None) -> str:
        """Packs each folder's files into blocks, as arv-put does."""
        folders: dict[str, dict[str, bytes]] = defaultdict(dict)
        for path, content in sorted((files or {}).items()):
            folder, _, name = f"./{path}".rpartition("/")
            folders[folder][name] = content
        lines = []
        for folder, inside in folders.items():
            data = memoryview(b"".join(inside.values()))
            blocks = (data[start : start + BLOCK] for start in range(0, len(data), BLOCK))
            lines.append(self._line(folder, blocks, {name: len(inside[name]) for name in inside}))
        return self.create("collection", manifest_text="".join(lines))

    def large_collection(self, data: Large, files: int = 1) -> str:
        """Cuts the data into the files "0", "1" and so on."""
        sizes = {str(number): data.size // files for number in range(files)}
        return self.create("collection", manifest_text=self._line(".", data.chunks(), sizes))

    def _line(self, folder: str, blocks: Iterable[memoryview], sizes: Mapping[str, int]) -> str:
        starts = accumulate(sizes.values(), initial=0)
        tokens = (f"{start}:{size}:{name}" for start, (name, size) in zip(starts, sizes.items()))
        return " ".join([folder, *map(self.put_block, blocks), *tokens]) + "\n"

    def hash_of(self, uuid: str) -> str:
        query = urllib.parse.urlencode({"select": '["portable_data_hash"]'})
        return str(self.call("GET", f"collections/{uuid}?{query}")["portable_data_hash"])

    def extents(self, uuid: str) -> dict[str, list[Extent]]:
        files: dict[str, list[Extent]] = defaultdict(list)
        for line in self.call("GET", f"collections/{uuid}")["manifest_text"].splitlines():
            folder, *words = line.split(" ")
            blocks = [word for word in words if ":" not in word]
            starts = list(accumulate((int(block.split("+")[1]) for block in blocks), initial=0))
            for token in words[len(blocks) :]:
                position, size, name = token.split(":", 2)
                if name == "\\056":
                    continue
                start, end = int(position), int(position) + int(size)
                extents = files[f"{folder}/{name}"[2:]]
                while start < end:
                    index = bisect_right(starts, start) - 1
                    length = min(end, starts[index + 1]) - start
                    extents.append((blocks[index], start - starts[index], length))
                    start += length
        return files

    def digests(self, uuid: str) -> dict[str, str]:
        """The MD5 of each file, as read from Keep."""

        @functools.lru_cache(maxsize=16)
        def block(locator: str) -> memoryview:
            return memoryview(self.request("GET", f"{self.keep_url}/{locator}"))

        def chunks(extents: list[Extent]) -> Iterator[memoryview]:
            return (block(locator)[start:][:length] for locator, start, length in extents)

        return {path: md5(chunks(extents)) for path, extents in self.extents(uuid).items()}

    def check(self, uuid: str, files: Mapping[str, bytes | Large]) -> None:
        """The collection must hold these files and no others."""
        expected = {
            path: md5(data.chunks() if isinstance(data, Large) else [data])
            for path, data in files.items()
        }
        wrong = {path for path, _ in self.digests(uuid).items() ^ expected.items()}
        require(not wrong, f"{len(wrong)} stored files differ, such as {min(wrong, default='')!r}")
