"""The Cloud TPU API, a VM's metadata server and a TPU's worker, all on loopback.

The API's description is the one that Google ships in google-api-python-client. Credentials come
from the mock's metadata server, since oauth2client sends those of a key file to Google's own host.
"""

import contextlib
import http.server
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc

NO_REAL_TPU = "TensorFlow reached the mock's worker"
_DESCRIPTION = "lib/*/site-packages/googleapiclient/discovery_cache/documents/tpu.v1.json"
_NODES = "/v1/projects/ours/locations/zone-a/nodes/"
_ERRORS = {
    "unauthenticated": (401, "Request had invalid authentication credentials."),
    "forbidden": (403, "Permission 'tpu.nodes.get' denied."),
    "failing": (503, "The service is currently unavailable."),
}
_TOKEN = "made-up"
_ACCOUNT = "/computeMetadata/v1/instance/service-accounts/default/"
_METADATA = {
    "/": "",
    "/computeMetadata/v1/project/project-id": "ours",
    "/computeMetadata/v1/instance/zone": "projects/1/zones/zone-a",
    _ACCOUNT: {"email": "default", "scopes": []},
    f"{_ACCOUNT}token": {"access_token": _TOKEN, "expires_in": 3600},
}


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        status, body = self.server.answer(self.path.partition("?")[0], self.headers)
        self.send_response(status)
        self.send_header("Content-Type", "text/plain" if type(body) is str else "application/json")
        self.send_header("Metadata-Flavor", "Google")
        self.end_headers()
        self.wfile.write((body if type(body) is str else json.dumps(body)).encode())

    def log_message(self, *_):
        pass


class _Worker(grpc.GenericRpcHandler):
    def service(self, details):
        return grpc.unary_unary_rpc_method_handler(
            lambda _, context: context.abort(grpc.StatusCode.INVALID_ARGUMENT, NO_REAL_TPU)
        )


class Cloud(http.server.ThreadingHTTPServer):
    def __init__(self, environment, gcloud_folder, worker):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.is_a_vm = True
        self.worker_port = worker.add_insecure_port("127.0.0.1:0")
        self.gcloud_login = gcloud_folder / "application_default_credentials.json"
        address = f"127.0.0.1:{self.server_port}"
        roots = dict.fromkeys(("rootUrl", "baseUrl", "mtlsRootUrl"), f"http://{address}/")
        self._description = json.loads(next(environment.glob(_DESCRIPTION)).read_text()) | roots
        # Every address that the libraries would try, and no login of the developer's.
        self.variables = {
            "TPU_API_DISCOVERY_URL": f"http://{address}/discovery",
            **dict.fromkeys(("GCE_METADATA_HOST", "GCE_METADATA_IP", "GCE_METADATA_ROOT"), address),
            "CLOUDSDK_CONFIG": str(gcloud_folder),
            "GOOGLE_APPLICATION_CREDENTIALS": "",
            "NO_GCE_CHECK": "",
            "no_proxy": "*",
        }

    def answer(self, path, headers):
        if path == "/discovery":
            return 200, self._description
        if not path.startswith("/v1/"):
            return (200, _METADATA[path]) if self.is_a_vm and path in _METADATA else (404, "")
        is_known = headers.get("Authorization") == f"Bearer {_TOKEN}"
        name = path.removeprefix(_NODES) if is_known else "unauthenticated"
        resource = path.removeprefix("/v1/")
        if name in ("ready", "preempted"):
            endpoints = [{"ipAddress": "127.0.0.1", "port": self.worker_port}]
            return 200, {"name": resource, "state": name.upper(), "networkEndpoints": endpoints}
        status, message = _ERRORS.get(name, (404, f"Resource '{resource}' was not found"))
        return status, {"error": {"code": status, "message": message}}


@contextlib.contextmanager
def serving(environment, gcloud_folder):
    worker = grpc.server(ThreadPoolExecutor(1), [_Worker()])
    with Cloud(environment, gcloud_folder, worker) as cloud:
        worker.start()
        threading.Thread(target=cloud.serve_forever, args=[0.05]).start()
        try:
            yield cloud
        finally:
            cloud.shutdown()
            worker.stop(None)
