"""Stands in for Prometheus and its adapter: serves a dispatcher's metrics as Kubernetes' external ones.

Arguments: the dispatcher's /metrics, a certificate and its key.
"""

import json
import ssl
import sys
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

from prometheus_client.parser import text_string_to_metric_families

GROUP = "external.metrics.k8s.io/v1beta1"
URL, CERTIFICATE, KEY = sys.argv[1:]


def values(name, selector):
    device = dict(term.split("=") for term in selector.split(","))["device"]
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(URL) as page:
        families = text_string_to_metric_families(page.read().decode())
    return [
        {"metricName": name, "value": f"{sample.value * 1000:.0f}m"}
        for family in families
        for sample in family.samples
        if sample.name == name and sample.labels["device"] == device
    ]


class Adapter(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        if url.path == f"/apis/{GROUP}":
            answer = {"kind": "APIResourceList", "apiVersion": "v1", "groupVersion": GROUP, "resources": []}
        elif url.path.startswith(f"/apis/{GROUP}/namespaces/"):
            items = values(url.path.rpartition("/")[2], parse_qs(url.query)["labelSelector"][0])
            answer = {"kind": "ExternalMetricValueList", "apiVersion": GROUP, "items": items}
        else:
            return self.send_error(404)
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())


context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.load_cert_chain(CERTIFICATE, KEY)
server = ThreadingHTTPServer(("127.0.0.1", 8443), Adapter)
server.socket = context.wrap_socket(server.socket, server_side=True)
server.serve_forever()
