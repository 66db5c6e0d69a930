"""Every page's Python and `feedline` lines run, and print what the page shows."""

import json
import os
import re

import pytest
import yaml
from cluster import Cluster
from command_line import parse
from docs.manual import PAGES, ROOT, Page, page
from docs.manual_files import write_example_files
from docs.manual_python import Interpreter, follow
from docs.manual_shell import Shell, feedline_arguments
from docs.manual_text import write_text_files
from puppet import Puppet
from storage_servers import s3_server
from stored_audio import write_manual_speech
from video_files import write_classes

# These need an edited copy of the source, MXNet's environment, the stand-in for a GPU, and a Ray cluster.
RUN_ELSEWHERE = {
    "docs/architecture.md": "tests/docs/test_manual_recipes.py",
    "docs/gluon.md": "tests/compat/gluon/test_gluon_manual.py",
    "docs/gpu.md": "tests/gpu/test_gpu_manual.py",
    "docs/cluster.md": "tests/compat/on_ray/test_ray_launch.py",
}
# `install()` lasts as long as the interpreter.
RUN_HERE = sorted(
    (each for each in PAGES if each.name not in RUN_ELSEWHERE), key=lambda each: each.name == "docs/torch.md"
)
# Other kinds of block, and the one page on which test_manual_reference.py checks each.
MONITORING_ONLY = {"screen", "promql", "json"}
every_page = pytest.mark.parametrize("each", PAGES, ids=lambda each: each.name)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    root = write_example_files(tmp_path_factory.mktemp("manual"))
    write_text_files(root)
    write_classes(root / "videos")
    write_manual_speech(root)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root)
        yield root


@pytest.fixture(scope="module")
def interpreter(files, service):
    """One for all pages, as importing torch takes seconds."""
    with Cluster(files) as processes:
        variables = os.environ | {"FEEDLINE_KEY_FILE": os.fspath(service["key_file"])}
        yield Puppet(processes, Interpreter, env=variables)


@pytest.fixture(scope="module")
def store(files, interpreter):
    """The manual's names for object storage, and what stands in for them."""
    import boto3
    from botocore.config import Config

    credentials = {"aws_access_key_id": "test", "aws_secret_access_key": "test"}
    settings = "".join(f"{name} = {value}\n" for name, value in credentials.items())
    (files / "aws").write_text(f"[training]\n{settings}")
    with pytest.MonkeyPatch.context() as patch, s3_server() as server:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        place = {"endpoint_url": server.url, "region_name": "us-east-1"}
        client = boto3.client("s3", **place, **credentials, config=Config(proxies={}))
        client.create_bucket(Bucket="bucket")
        for shard in files.glob("imagenet/*.tar"):
            client.put_object(Bucket="bucket", Key=shard.name, Body=shard.read_bytes())
        interpreter.set_variables(
            AWS_EC2_METADATA_DISABLED="true",
            AWS_ENDPOINT_URL=server.url,
            AWS_SHARED_CREDENTIALS_FILE=os.fspath(files / "aws"),
            AWS_CONFIG_FILE=os.devnull,
            AWS_DEFAULT_REGION="us-east-1",
            no_proxy="127.0.0.1",
        )
        yield {"https://store.example.com": server.url, "s3://bucket": "s3://bucket"}


@pytest.fixture
def shell(files, cluster, service, store):
    return Shell(cluster, service["key_file"], service["address"], store)


@pytest.mark.parametrize(
    ("text", "error", "complaint"),
    [
        ("```python\nmissing\n```", NameError, "missing"),
        ("```python\nprint(1)\n```\n```text\n2\n```", AssertionError, "shows"),
        ("```text\n2\n```", AssertionError, "output of nothing"),
        ("```python\nimport feedline\nlazy = feedline.DataLoader([1, None], 2)\n```", TypeError, "None"),
        ("```python\nunused = 'tcp://elsewhere:1'\n```", AssertionError, "no server to stand in"),
        ("```sh\nfeedline pack nowhere out.rec\n```", AssertionError, "nowhere"),
    ],
)
def test_a_wrong_page_fails(interpreter, shell, text, error, complaint):
    with pytest.raises(error, match=complaint):
        follow(Page("wrong.md", text), interpreter, shell)


def test_the_checkpoint_example_goes_on_when_it_is_run_again(files, interpreter):
    example = page("resume").code("python")[0].code
    report = "```python\nprint(first_epoch)\n```\n```text\n{}\n```\n"
    for first_epoch in (0, 2):
        follow(Page("resume.md", f"```python\n{example}```\n{report.format(first_epoch)}"), interpreter)
    (files / "checkpoint.pt").unlink()


@pytest.mark.parametrize("each", RUN_HERE, ids=lambda each: each.name)
def test_a_page_can_be_followed(each, interpreter, shell):
    follow(each, interpreter, shell)


def test_the_cluster_pages_commands_run(shell):
    for block in page("cluster").code("sh"):
        for words in block.commands():
            shell.run(words)


@pytest.mark.parametrize(("name", "test"), RUN_ELSEWHERE.items())
def test_a_page_that_is_not_run_here_is_run_elsewhere(name, test):
    assert f'page("{name.removeprefix("docs/").removesuffix(".md")}")' in (ROOT / test).read_text()


@pytest.mark.parametrize("topic", ["architecture", "gluon"])
def test_a_page_that_is_run_with_no_shell_has_no_command_to_leave_out(topic):
    assert not any(feedline_arguments(words) for each in page(topic).code("sh") for words in each.commands())


@every_page
def test_no_block_escapes_the_tests(each):
    assert not re.search(r"```|~~~|<pre|\n\n(?: {4}|\t)", each.prose), "set code in fences, at the margin"
    known = {"python", "sh", "text", "yaml", "diagram"}
    if each.name == "docs/monitoring.md":
        known |= MONITORING_ONLY
    if each.name == "docs/architecture.md":
        known.add("diff")  # test_manual_recipes.py applies these.
    assert not [block for block in each.blocks if block.language not in known]
    for block in each.code("yaml"):
        assert isinstance(yaml.safe_load(block.code), dict)
    for block in each.code("json"):
        json.loads(block.code)


@every_page
def test_every_feedline_line_parses(each):
    for block in each.code("sh"):
        for words in block.commands():
            if arguments := feedline_arguments(words):
                parse(*arguments)
            elif "feedline" in words:  # As the name of a release, and not as a program.
                assert words[:2] == ["helm", "install"], f"{each.name}:{block.line} is not understood"
