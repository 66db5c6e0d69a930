"""The script on a real Slurm cluster of two nodes."""

import json
import os
import re
import sys

import pytest
from cluster import Cluster, eventually
from deploy_tools import DEPLOY, TRAINED, TRAINER, attempt, needs, run, train

from feedline.protocol.keys import default_key_file

pytestmark = needs("munged", "slurmctld", "slurmd", "sbatch")

_CONFIGURATION = """
ClusterName=check
SlurmctldHost={nodes[0].name}
SlurmUser=root
AuthInfo=socket={folder}/munge
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
SlurmdSpoolDir={folder}/%n
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
NodeName={nodes[0].name},{nodes[1].name} CPUs=2
PartitionName=all Nodes=ALL Default=YES
"""


class Slurm:
    def __init__(self, daemons, nodes):
        self.folder, self.login = daemons.folder, nodes[0]
        folder = self.folder
        (folder / "slurm.conf").write_text(_CONFIGURATION.format(folder=folder, nodes=nodes))
        self._variables = os.environ | {"SLURM_CONF": str(folder / "slurm.conf")}
        run("mungekey", f"--keyfile={folder}/munge.key")
        files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
        daemons.start(
            ["munged", "--foreground", "--force", f"--socket={folder}/munge", *files], on=self.login
        )
        eventually((folder / "munge").exists)
        daemons.start(["slurmctld", "-D"], on=self.login, env=self._variables)
        for node in nodes:
            daemons.start(["slurmd", "-D"], on=node, env=self._variables)
        eventually(lambda: self.ask("sinfo", "--noheader", "--format=%D %t") == "2 idle")

    def ask(self, *command, **variables):
        return attempt(*command, on=self.login, env=self._variables | variables).stdout.strip()

    def submit(self, *command, **variables):
        flags = "--parsable", "--nodes=2", "--cpus-per-task=1", f"--chdir={self.folder}"
        return int(self.ask("sbatch", *flags, DEPLOY / "feedline.sbatch", *command, **variables))

    def output(self, job):
        file = self.folder / f"slurm-{job}.out"
        return file.read_text() if file.exists() else ""

    def await_end(self, job):
        def state():
            return re.search("JobState=(COMPLETED|FAILED)", self.ask("scontrol", "show", "job", job))

        return eventually(state, 120)[1]


@pytest.fixture(scope="module")
def slurm(network, tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("slurm")) as daemons:
        yield Slurm(daemons, [network.add_machine(), network.add_machine()])


def test_a_command_is_served_and_the_job_ends_with_it(slurm):
    job = slurm.submit(sys.executable, "-c", TRAINER)
    assert (slurm.await_end(job), TRAINED in slurm.output(job)) == ("COMPLETED", True)
    assert not [each for each in slurm.login.processes() if "serve" in each.cmdline()]


def test_a_command_that_fails_fails_the_job(slurm):
    assert slurm.await_end(slurm.submit("false")) == "FAILED"


def test_it_serves_other_machines_takes_more_pools_and_drains(slurm, network):
    first = slurm.submit()
    address = eventually(lambda: re.search(r"connect to (\S+)", slurm.output(first)))[1]
    second = slurm.submit(FEEDLINE_ADDRESS=address)

    def status():
        return json.loads(slurm.ask("feedline", "status", address, "--json"))

    eventually(lambda: len(status()["pools"]) == 4)
    train(address, default_key_file(), on=network.add_machine())
    slurm.ask("scancel", "--signal=URG", second)
    assert (slurm.await_end(second), slurm.output(second).count("drained")) == ("COMPLETED", 2)
    assert (len(status()["pools"]), status()["pools_lost"]) == (2, 0)
    slurm.ask("scancel", "--signal=URG", first)
    assert (slurm.await_end(first), slurm.output(first).count("drained")) == ("COMPLETED", 2)
