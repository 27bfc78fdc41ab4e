"""A TCP relay through which a test delays, swallows, resets or records a connection."""

import contextlib
import random
import socket
import struct
import time
from threading import Thread


class Relay:
    def __init__(self, target, delay=0.0, seed=0, at="127.0.0.1", records=False):
        host, port = target.rsplit(":", 1)
        self._target = (host, int(port))
        self._delay = delay
        self._random = random.Random(seed)
        self._listener = socket.create_server((at, 0))
        self._sockets = []
        self.address = f"{at}:{self._listener.getsockname()[1]}"
        self.connections = 0
        self.swallows = set()  # "requests", "replies"
        self.swallowed = 0
        self.recorded = {"requests": bytearray(), "replies": bytearray()} if records else None
        Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.reset()

    def reset(self):
        """Breaks every connection, and lets new ones through whole."""
        sockets, self._sockets = self._sockets, []
        for each in sockets:
            with contextlib.suppress(OSError):
                each.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                each.shutdown(socket.SHUT_RDWR)
        self.swallows = set()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client = self._listener.accept()[0]
                self.connections += 1
                Thread(target=self._serve, args=(client,), daemon=True).start()

    def _serve(self, client):
        with client, contextlib.suppress(OSError), socket.create_connection(self._target) as server:
            self._sockets += [client, server]
            back = Thread(target=self._pump, args=(server, client, "replies"), daemon=True)
            back.start()
            self._pump(client, server, "requests")
            back.join()

    def _pump(self, source, sink, direction):
        with contextlib.suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 20):
                if direction in self.swallows:
                    self.swallowed += len(data)
                    continue
                if self.recorded:
                    self.recorded[direction] += data
                time.sleep(self._random.uniform(0, self._delay))
                sink.sendall(data)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)
