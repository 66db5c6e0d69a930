from docs.manual import page
from docs.manual_files import write_example_files
from docs.manual_python import Interpreter, follow
from docs.manual_shell import Shell


def test_the_page_on_gpus_can_be_followed(stand_in, cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(write_example_files(tmp_path))
    follow(page("gpu"), Interpreter(), Shell(cluster, cluster.key_file))
