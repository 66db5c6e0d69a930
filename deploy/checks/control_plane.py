"""Kubernetes without nodes: etcd, the API server and the controllers, on one of a network's machines."""

import json
import secrets
import sys
from pathlib import Path

from cluster import eventually
from deploy_tools import attempt, run


class ControlPlane:
    def __init__(self, daemons, machine):
        self._daemons, self._machine, folder = daemons, machine, daemons.folder
        self._key, self._certificate = folder / "tls.key", folder / "tls.crt"
        self._kubeconfig = f"--kubeconfig={folder}/kubeconfig"
        new_certificate = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=localhost"
        name = "-addext", "subjectAltName=DNS:localhost"
        run(*new_certificate.split(), *name, "-keyout", self._key, "-out", self._certificate)
        token = secrets.token_hex()
        (folder / "tokens").write_text(f"{token},admin,admin,system:masters\n")
        server = "--server=https://localhost:6443", f"--certificate-authority={self._certificate}"
        self.kubectl("config", "set-cluster", "check", *server)
        self.kubectl("config", "set-credentials", "admin", f"--token={token}")
        self.kubectl("config", "set-context", "check", "--cluster=check", "--user=admin")
        self.kubectl("config", "use-context", "check")

        daemons.start(["etcd", f"--data-dir={folder}/etcd"], on=machine)
        api_server = [
            "kube-apiserver",
            "--etcd-servers=http://127.0.0.1:2379",
            "--bind-address=127.0.0.1",
            f"--advertise-address={machine.host}",
            "--service-cluster-ip-range=10.96.0.0/16",
            "--authorization-mode=RBAC",
            f"--token-auth-file={folder}/tokens",
            f"--tls-cert-file={self._certificate}",
            f"--tls-private-key-file={self._key}",
            "--service-account-issuer=check",
            f"--service-account-key-file={self._key}",
            f"--service-account-signing-key-file={self._key}",
        ]
        daemons.start(api_server, on=machine)
        eventually(lambda: self.succeeds("get", "--raw=/readyz"), 180)
        controllers = "--controllers=deployment,replicaset,serviceaccount,horizontalpodautoscaling"
        flags = "--leader-elect=false", "--secure-port=0", "--horizontal-pod-autoscaler-sync-period=2s"
        daemons.start(["kube-controller-manager", self._kubeconfig, controllers, *flags], on=machine)

    def _client(self, program, *arguments):
        home = f"HOME={self._daemons.folder}"  # For their caches.
        return "env", home, program, self._kubeconfig, *arguments

    def kubectl(self, *arguments, **options):
        return run(*self._client("kubectl", *arguments), on=self._machine, **options)

    def succeeds(self, *arguments):
        return attempt(*self._client("kubectl", *arguments), on=self._machine).returncode == 0

    def helm(self, *arguments, **options):
        return run(*self._client("helm", *arguments), on=self._machine, **options)

    def get(self, *what):
        return json.loads(self.kubectl("get", *what, "--output=json"))

    def serve_external_metrics(self, url):
        """Those at `url`, as an adapter would from Prometheus."""
        adapter = Path(__file__).with_name("metrics_adapter.py")
        self._daemons.start([sys.executable, adapter, url, self._certificate, self._key], on=self._machine)
        self.kubectl("create", "service", "externalname", "adapter", "--external-name=localhost")
        service = {
            "apiVersion": "apiregistration.k8s.io/v1",
            "kind": "APIService",
            "metadata": {"name": "v1beta1.external.metrics.k8s.io"},
            "spec": {
                "group": "external.metrics.k8s.io",
                "version": "v1beta1",
                "groupPriorityMinimum": 100,
                "versionPriority": 100,
                "insecureSkipTLSVerify": True,
                "service": {"namespace": "default", "name": "adapter", "port": 8443},
            },
        }
        self.kubectl("apply", "--filename=-", input=json.dumps(service))
