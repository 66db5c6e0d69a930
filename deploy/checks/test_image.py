"""Builds the Dockerfile with Buildah, which needs no engine, and runs what it made in a chroot.

No image is pulled: the base is Debian with its own Python, made by debootstrap.
"""

import json
import os
import shutil
import ssl

import pytest
from cluster import eventually
from deploy_tools import DEPLOY, TRAINED, TRAINER, attempt, fetch, needs, run

from feedline.protocol.keys import Key

pytestmark = [needs("buildah", "debootstrap", "curl"), pytest.mark.timeout(1800)]

_PYTHON = "python3-dev,python3-pip,python3-venv,python-is-python3,ca-certificates"


@pytest.fixture(scope="module")
def buildah(network, tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")

    def buildah(*arguments):
        storage = "--storage-driver=overlay", f"--root={folder}/store", f"--runroot={folder}/run"
        return run("buildah", *storage, *arguments).strip()

    try:
        base = buildah("from", "scratch")
        root = buildah("mount", base)
        run("debootstrap", "--variant=minbase", f"--include={_PYTHON}", "bookworm", root)
        # pip trusts in there what it does here.
        shutil.copy(
            os.environ.get("PIP_CERT") or ssl.get_default_verify_paths().cafile, f"{root}/etc/pip.pem"
        )
        buildah("config", "--env=PIP_CERT=/etc/pip.pem", "--env=PATH=/usr/sbin:/usr/bin:/sbin:/bin", base)
        buildah("commit", "--rm", base, "localhost/base")
        yield buildah
    finally:
        buildah("rm", "--all")
        attempt("umount", folder / "store" / "overlay")
        shutil.rmtree(folder)


class Image:
    def __init__(self, buildah, *flags):
        flags += "--isolation=chroot", "--pull-never", "--layers", "--build-arg=BASE=localhost/base"
        flags += f"--file={DEPLOY}/Dockerfile", f"--ignorefile={DEPLOY}/Dockerfile.dockerignore"
        buildah("build", *flags, "--tag=localhost/feedline", DEPLOY.parent)
        self.config = json.loads(buildah("inspect", "--type=image", "localhost/feedline"))["OCIv1"]["config"]
        self._root = buildah("mount", buildah("from", "--pull-never", "localhost/feedline"))

    def command(self, *command, **variables):
        """As the image's user, with nothing to write to but /tmp."""
        root = self._root
        mounts = f"mount --bind -o ro {root} {root} && mount -t tmpfs tmpfs {root}/tmp"
        mounts += f" && mount --rbind /dev {root}/dev && mount --rbind /proc {root}/proc"
        variables = [*self.config["Env"], *(f"{name}={value}" for name, value in variables.items())]
        enter = "chroot", f"--userspec={self.config['User']}", root, "env", "-i", *variables
        return ["unshare", "--mount", "sh", "-c", f'{mounts} && exec "$@"', "sh", *enter, *command]


def test_the_default_image_serves_an_epoch_natively_as_a_plain_user_and_drains(buildah, network, cluster):
    image, machine, key = Image(buildah), network.add_machine(), Key.generate().text()
    assert run(*image.command("id", "-u")).strip() == "10001"
    assert (
        "libjpeg-turbo" in run(*image.command("feedline", "doctor")).partition("Decoder")[2].splitlines()[0]
    )
    command = *image.config["Entrypoint"], *image.config["Cmd"]
    server = cluster.start(image.command(*command, FEEDLINE_KEY=key, FEEDLINE_METRICS=7412), on=machine)
    cluster.await_line(server, "serving at")
    eventually(lambda: fetch("http://127.0.0.1:7412/readyz", on=machine))
    trainer = image.command("python", "-c", TRAINER, FEEDLINE_KEY=key, FEEDLINE_ADDRESS=machine.host)
    assert TRAINED in run(*trainer, on=network.add_machine())
    server.terminate()
    assert (server.wait(), "drained" in server.log.read_text()) == (0, True)


def test_the_cuda_image_has_what_compiles_the_kernels(buildah):
    image = Image(buildah, "--target=cuda")
    assert run(*image.command("id", "-u")).strip() == "10001"
    source = "import cupy; print(cupy.cuda.nvrtc.getVersion()[0])"
    assert run(*image.command("python", "-c", source)).strip() == "13"
