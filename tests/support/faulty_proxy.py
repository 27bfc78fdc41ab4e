"""An HTTP proxy in front of one store, which takes its orders as lines of JSON on stdin.

usage: faulty_proxy.py URL [CERTIFICATE KEY]
"""

import contextlib
import http.client
import json
import re
import ssl
import sys
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

# These never reach the store.
ERRORS = {
    "busy": (503, "SlowDown"),
    "broken": (500, "InternalError"),
    "conflict": (409, "ConditionalRequestConflict"),
    "refused": (400, "InvalidRequest"),
    "late_error": (200, "InternalError"),
}


@dataclass
class Rule:
    fault: str
    pattern: str
    skip: int
    times: int | None
    every: int
    seen: int = 0
    cleared: threading.Event = field(default_factory=threading.Event)

    def hits(self, line):
        if not re.search(self.pattern, line):
            return False
        self.seen += 1
        turn, rest = divmod(self.seen - self.skip - 1, self.every)
        return turn >= 0 and rest == 0 and (self.times is None or turn < self.times)


rules, log, held = [], [], []
lock = threading.Lock()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def serve(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        line = f"{self.command} {self.path}"
        with lock:
            rule = next(iter([rule for rule in rules if rule.hits(line)]), None)
            fault = rule and rule.fault
            log.append((line, fault))
            if fault == "held":
                held.append(threading.current_thread())
        self.close_connection = fault in ("reset", "lost_reply", "cut", "held", "silent")
        if fault in ("held", "silent"):
            rule.cleared.wait()
        if fault in ("reset", "silent"):
            return
        if fault in ERRORS:
            status, code = ERRORS[fault]
            # S3 too repeats what it was sent.
            inside = f"<Code>{code}</Code><Message>planted</Message><Sent>{self.headers}</Sent>"
            self.answer(status, [], f"<Error>{inside}</Error>".encode())
            return
        if fault == "flipped" and body:
            body = bytes([body[0] ^ 1]) + body[1:]
        status, headers, content = self.forward(body)
        if fault == "unconditional" and status == 412:
            status, content = 200, b""
        if fault != "lost_reply":
            self.answer(status, headers, content, len(content) // 2 if fault == "cut" else None)

    def forward(self, body):
        address = sys.argv[1].removeprefix("http://")
        headers = {name: value for name, value in self.headers.items() if name != "Expect"}
        with contextlib.closing(http.client.HTTPConnection(address, timeout=60)) as store:
            store.request(self.command, self.path, body, headers)
            reply = store.getresponse()
            return reply.status, reply.getheaders(), reply.read()

    def answer(self, status, headers, content, most=None):
        self.send_response_only(status)
        for name, value in headers:
            if name.lower() not in ("content-length", "transfer-encoding", "connection"):
                self.send_header(name, value)
        self.send_header("Content-Length", len(content))
        self.end_headers()
        self.wfile.write(content[:most])

    do_GET = do_PUT = do_POST = do_DELETE = serve


class Server(ThreadingHTTPServer):
    request_queue_size = 64

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), OSError):  # clients hang up on what is slow
            super().handle_error(request, client_address)


def obey(server, verb, *arguments):
    with lock:
        if verb == "add":
            rules.append(Rule(*arguments))
        if verb != "clear":
            return list(log) if verb == "log" else server.server_port
        while rules:
            rules.pop().cleared.set()
    while held:
        held.pop().join()
    return None


def main():
    server = Server(("127.0.0.1", 0), Handler)
    if sys.argv[2:]:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(*sys.argv[2:])
        server.socket = context.wrap_socket(server.socket, server_side=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    for order in sys.stdin:
        print(json.dumps(obey(server, *json.loads(order))), flush=True)


if __name__ == "__main__":
    main()
