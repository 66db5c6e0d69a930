import json
import sys

from cluster import eventually
from deploy_tools import fetch, needs

pytestmark = needs("prometheus", "curl")

_TRAINER = """
import socket, threading, feedline
socket.gethostname = lambda: 'a"b\\\\c\\n# d'
loader = feedline.DataLoader(range(100), 10, address={address!r}, key_file={key_file!r})
list(loader)
threading.Event().wait()
"""


def test_prometheus_reads_every_number_whatever_a_trainer_is_called(network, cluster):
    machine = network.add_machine()
    cluster.serve("--metrics=7412", workers=1, on=machine)
    source = _TRAINER.format(address=cluster.address, key_file=str(cluster.key_file))
    cluster.start([sys.executable, "-c", source], on=machine)
    job = {
        "job_name": "feedline",
        "scrape_interval": "1s",
        "static_configs": [{"targets": ["127.0.0.1:7412"]}],
    }
    (cluster.folder / "prometheus.yml").write_text(json.dumps({"scrape_configs": [job]}))
    cluster.start(["prometheus", "--web.listen-address=127.0.0.1:9090"], on=machine)

    def finished_trainers():
        answer = fetch(
            "http://127.0.0.1:9090/api/v1/query?query=feedline_trainer_batches_total==10", on=machine
        )
        return answer and json.loads(answer)["data"]["result"]

    (series,) = eventually(finished_trainers)
    assert series["metric"]["trainer"].startswith(r'a"b\c\n# d/')
