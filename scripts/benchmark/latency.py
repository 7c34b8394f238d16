"""A relay on loopback that makes a server seem far away."""

import contextlib
import queue
import socket
import socketserver
import threading
import time
import urllib.parse
from collections.abc import Iterator

from .run import Run

ONE_WAY_SECONDS = 0.010


def _relay(source: socket.socket, sink: socket.socket) -> None:
    underway: queue.SimpleQueue[tuple[float, bytes]] = queue.SimpleQueue()

    def deliver() -> None:
        with contextlib.suppress(OSError):
            while (packet := underway.get())[1]:
                time.sleep(max(0, packet[0] - time.monotonic()))
                sink.sendall(packet[1])
            sink.shutdown(socket.SHUT_WR)

    sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    sender = threading.Thread(target=deliver, daemon=True)
    sender.start()
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 20):
            underway.put((time.monotonic() + ONE_WAY_SECONDS, data))
    underway.put((0, b""))
    sender.join()


@contextlib.contextmanager
def _relay_to(address: str) -> Iterator[str]:
    host, _, port = address.rpartition(":")

    class Handler(socketserver.BaseRequestHandler):
        def handle(self) -> None:
            with socket.create_connection((host, int(port))) as server:
                threading.Thread(target=_relay, args=(self.request, server), daemon=True).start()
                _relay(server, self.request)

    class Server(socketserver.ThreadingTCPServer):
        daemon_threads = True
        request_queue_size = 128

    with Server(("127.0.0.1", 0), Handler) as relay:
        threading.Thread(target=relay.serve_forever, daemon=True).start()
        try:
            yield f"127.0.0.1:{relay.server_address[1]}"
        finally:
            relay.shutdown()


@contextlib.contextmanager
def delayed(run: Run) -> Iterator[None]:
    """Meanwhile, each of the client's round trips to the API and to Keep takes 20 ms longer."""
    keep, near = urllib.parse.urlsplit(run.api.keep_url), run.settings
    with _relay_to(near["ARVADOS_API_HOST"]) as far_api, _relay_to(keep.netloc) as far_keep:
        far = {"ARVADOS_API_HOST": far_api, "ARVADOS_KEEP_SERVICES": f"{keep.scheme}://{far_keep}"}
        run.settings = {**near, **far}
        yield
        run.settings = near
