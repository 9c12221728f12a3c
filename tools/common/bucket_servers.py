"""Real bucket servers on loopback, each behind a gateway that counts requests and can fail them.

The servers are gcp-storage-emulator and moto. The first ignores conditional writes, so the gateway
enforces them as Google documents them.
"""

import contextlib
import dataclasses
import fcntl
import http.client
import http.server
import json
import logging
import os
import random
import re
import socket
import struct
import subprocess
import threading
import time
from collections.abc import Iterator
from urllib.parse import parse_qs, quote, unquote, urlsplit

BUCKET = "bucket"
_OWN_NAMESPACE = "MESHRUN_TESTS_HAVE_OWN_NAMESPACE"
_SET_FLAGS, _UP = 0x8914, 1
_REFUSALS = {
    "credentials": (401, 403, "InvalidAccessKeyId", "Anonymous caller does not have access."),
    "writes": (403, 403, "AccessDenied", "The caller does not have permission."),
    "everything": (503, 500, "InternalError", "We encountered an internal error."),
}


def in_namespace(command: list[str]) -> list[str] | None:
    """With a network of only loopback, since these clients like to call cloud metadata servers."""
    start = ["unshare", "--net", "--uts", *([] if os.geteuid() == 0 else ["--map-root-user"])]
    with contextlib.suppress(OSError):
        if subprocess.run([*start, "true"], capture_output=True).returncode == 0:
            return [*start, "env", f"{_OWN_NAMESPACE}=1", *command]
    return None


def has_only_loopback() -> bool:
    return _OWN_NAMESPACE in os.environ


def bring_loopback_up() -> None:
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    socket.sethostname("localhost")  # Gloo listens at the address of the host's name.


@dataclasses.dataclass(frozen=True)
class Request:
    method: str
    target: str
    status: int
    sent: int  # Bytes of the request's body.
    received: int
    time: float
    written: str | None  # The object that it created or replaced.
    range: str | None


class Gateway(http.server.ThreadingHTTPServer):
    daemon_threads = True
    request_queue_size = 128

    def __init__(self, kind: str, port_behind: int) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.kind, self.port_behind = kind, port_behind
        self.root = f"{kind}://{BUCKET}"
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.one_at_a_time = threading.Lock()
        self.reset()

    def reset(self) -> None:
        self.requests: list[Request] = []
        self.failing_share = 0.0
        self.failures = 0
        self.refuses: str | None = None  # A key of _REFUSALS.
        self.refused_targets = ""  # A regular expression that narrows `refuses`.
        self.lost_uploads: list[int] = []  # The statuses of the next resumable uploads.
        self.keeps_folders = False  # As a hierarchical gs:// bucket does, once they are empty.
        self.folders: set[str] = set()
        self._lost: dict[str, int] = {}
        self.random = random.Random(0)

    def status_if_lost(self, target: str) -> int | None:
        """A lost upload stays lost, also for the request that would cancel it."""
        upload = parse_qs(urlsplit(target).query).get("upload_id", [""])[0]
        if upload and upload not in self._lost and self.lost_uploads:
            self._lost[upload] = self.lost_uploads.pop()
        return self._lost.get(upload)

    def handle_error(self, *_: object) -> None:
        """Killed clients leave broken connections."""

    def forward(
        self, method: str, target: str, body: bytes = b"", headers: dict[str, str] | None = None
    ) -> tuple[int, dict[str, str], bytes]:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port_behind)) as link:
            link.request(method, target, body, headers or {})
            response = link.getresponse()
            return response.status, dict(response.getheaders()), response.read()

    def generation(self, name: str) -> str:
        status, _, body = self.forward("GET", f"/storage/v1/b/{BUCKET}/o/{quote(name, '')}")
        return str(json.loads(body)["generation"]) if status == 200 else "0"

    def with_folders(self, target: str, listing: bytes) -> bytes:
        """Adds empty folders to a listing, as a client that asks for them would get it."""
        query = parse_qs(urlsplit(target).query)
        if "delimiter" not in query:
            return listing
        below = re.compile(re.escape(query.get("prefix", [""])[0]) + "[^/]*/")
        found = {match[0] for folder in self.folders if (match := below.match(folder))}
        answer = json.loads(listing)
        prefixes = sorted(found.union(answer.get("prefixes", [])))
        return json.dumps(answer | {"prefixes": prefixes}).encode()

    def shortest_gap_between_writes(self) -> float:
        """Of any one object, in seconds."""
        last: dict[str, float] = {}
        gaps = [float("inf")]
        for request in self.requests:
            if request.written:
                gaps.append(request.time - last.get(request.written, -float("inf")))
                last[request.written] = request.time
        return min(gaps)


class _Handler(http.server.BaseHTTPRequestHandler):
    server: Gateway
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_: object) -> None:
        pass

    def _serve(self) -> None:
        gateway = self.server
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with gateway.one_at_a_time:
            failure = None
            if gateway.random.random() < gateway.failing_share:
                failure = gateway.random.choice(["error", "no request", "no answer"])
                gateway.failures += 1
            refusal = self._refusal(
                "everything" if failure == "error" else gateway.refuses, failure
            )
            if failure == "no request":
                self.close_connection = True
                return
            status, headers, content = refusal or self._answer(body)
            written = self._written(body) if status == 200 else None
            if gateway.keeps_folders and written:
                gateway.folders.add(written.rpartition("/")[0] + "/")
            elif gateway.keeps_folders and status == 200:
                content = gateway.with_folders(self.path, content)
            sizes = (len(body), len(content))
            facts = (time.monotonic(), written, self.headers.get("Range"))
            gateway.requests.append(Request(self.command, self.path, status, *sizes, *facts))
        if failure == "no answer":  # The server has acted, and the client will ask again.
            self.close_connection = True
            return
        self.send_response_only(status)
        for name, value in headers.items():
            if name.lower() not in ("content-length", "connection", "transfer-encoding"):
                self.send_header(name, value)
        length = headers.get("Content-Length", 0) if self.command == "HEAD" else len(content)
        self.send_header("Content-Length", str(length))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = do_PATCH = _serve  # noqa: N815

    def _refusal(
        self, reason: str | None, failure: str | None
    ) -> tuple[int, dict[str, str], bytes] | None:
        is_spared = reason == "writes" and self.command in ("GET", "HEAD")
        is_aimed_at = failure or re.search(self.server.refused_targets, unquote(self.path))
        if not reason or is_spared or not is_aimed_at:
            return None
        of_gs, of_s3, code, message = _REFUSALS[reason]
        if self.server.kind == "gs":
            return of_gs, {}, json.dumps({"error": {"code": of_gs, "message": message}}).encode()
        xml = f"<Error><Code>{code}</Code><Message>{message}</Message></Error>"
        return of_s3, {}, xml.encode()

    def _answer(self, body: bytes) -> tuple[int, dict[str, str], bytes]:
        if code := self.server.status_if_lost(self.path):
            return code, {}, json.dumps({"error": {"code": code, "message": "Lost"}}).encode()
        if self.server.kind == "gs":
            wanted = parse_qs(urlsplit(self.path).query).get("ifGenerationMatch")
            if wanted and wanted[0] != self.server.generation(self._object(body) or ""):
                return 412, {}, b'{"error": {"code": 412, "message": "Precondition Failed"}}'
        headers = {k: v for k, v in self.headers.items() if k.lower() != "expect"}
        return self.server.forward(self.command, self.path, body, headers)

    def _object(self, body: bytes) -> str | None:
        parts = urlsplit(self.path)
        if self.server.kind == "s3":
            return unquote(parts.path).removeprefix(f"/{BUCKET}/")
        if named := parse_qs(parts.query).get("name"):
            return named[0]
        if "/o/" in parts.path:
            return unquote(parts.path.rpartition("/o/")[2])
        in_body = re.search(rb'"name": ?"([^"]+)"', body[:1000])
        return in_body[1].decode() if in_body else None

    def _written(self, body: bytes) -> str | None:
        is_part = re.search("uploads|partNumber|upload_id|[?]delete", self.path)
        return self._object(body) if self.command in ("PUT", "POST") and not is_part else None


@contextlib.contextmanager
def serving(kind: str) -> Iterator[Gateway]:
    """Sets the variables that lead every client here, in this process and in its children."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    for logger in ("werkzeug", "gcp_storage_emulator"):  # They report every absent object.
        logging.getLogger(logger).setLevel(logging.CRITICAL)
    if kind == "gs":
        from gcp_storage_emulator.server import create_server

        server = create_server("127.0.0.1", port, in_memory=True, default_bucket=BUCKET)
    else:
        from moto.server import ThreadedMotoServer

        server = ThreadedMotoServer("127.0.0.1", port, verbose=False)
    server.start()
    with Gateway(kind, port) as gateway:
        threading.Thread(target=gateway.serve_forever, daemon=True).start()
        if kind == "s3":
            gateway.forward("PUT", f"/{BUCKET}")
        os.environ.update(_variables(gateway))
        try:
            yield gateway
        finally:
            gateway.shutdown()
            server.stop()


def _variables(gateway: Gateway) -> dict[str, str]:
    if gateway.kind == "s3":
        return {
            "AWS_ENDPOINT_URL": gateway.url,
            "AWS_ACCESS_KEY_ID": "testing",
            "AWS_SECRET_ACCESS_KEY": "testing",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
    return {
        "STORAGE_EMULATOR_HOST": gateway.url,
        "NO_GCE_CHECK": "true",
        "GCE_METADATA_HOST": "127.0.0.1:1",
        "GCE_METADATA_ROOT": "127.0.0.1:1",
        "TENSORSTORE_GCS_HTTP_URL": gateway.url,
        "TENSORSTORE_GCS_HTTP_VERSION": "1.1",
        "GOOGLE_AUTH_TOKEN_FOR_TESTING": "testing",
    }
