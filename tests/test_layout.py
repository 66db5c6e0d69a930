import ast
import graphlib
import os
import re
import subprocess
import sys
from collections import Counter
from importlib.util import resolve_name
from pathlib import Path

import numpy as np
import pytest
from cluster import run_script

from feedline import DataLoader

ROOT = Path(__file__).parent.parent

SERVICE = {"client", "job", "protocol", "server"}
# What the service is built from. The compiler and compat/ are above these, and may import any of them.
FOUNDATIONS = {"gpu", "samplers", "serialise", "state", "streams", "system", "transforms"}
MAY_IMPORT = {
    "transforms": set(),
    "state": {"transforms"},
    "system": {"protocol"},
    "protocol": {"system"},
    "job": {"protocol", "samplers", "serialise", "state", "streams", "system", "transforms"},
    "samplers": {"job", "state", "system", "transforms"},
    "streams": {"job", "state", "transforms"},
    "serialise": {"job", "protocol", "samplers", "state", "system", "transforms"},
    "gpu": {"job", "protocol", "state", "system", "transforms"},
    "server": {"gpu", "job", "protocol", "system"},
    "client": {"job", "protocol", *FOUNDATIONS},
    "sources": {"compat", "job", "protocol", "samplers", "system", "transforms"},
    "compiler": {"compat", "job", "protocol", "samplers", "sources", "state", "system", "transforms"},
    "compat": {"client", "compiler", "job", "protocol", "sources", *FOUNDATIONS},
}
OPEN_TO_ALL = ["system", "registry"]  # It imports nothing of Feedline's.
# Python runs it as a top-level module, where a relative import cannot work.
OUTSIDE_THE_PACKAGE = ROOT / "compat/autopatch/startup/sitecustomize.py"
FRAMEWORKS = {"cupy", "cv2", "jax", "mxnet", "ray", "tensorflow", "torch", "torchvision"}


def imports_in(source):
    """Each name as it is written, at any depth: in functions, for type checkers and by `import_module`."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (each.name for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            home = "." * node.level + (f"{node.module}." if node.module else "")
            yield from (home + each.name for each in node.names)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("import_module", "__import__")):
            texts = (each.value for each in ast.walk(node) if isinstance(each, ast.Constant))
            yield from (text for text in texts if isinstance(text, str))
        elif isinstance(node, ast.Constant) and re.fullmatch(r"\.\.+[a-z_][\w.]*", str(node.value)):
            yield node.value  # In a table of what to import later.


def parts_imported_by(source, package):
    names = (resolve_name(name, package).split(".") for name in imports_in(source))
    ours = (name for name in names if name[0] == "feedline" and name[1:3] != OPEN_TO_ALL)
    return {name[1] if name[1:] else "feedline" for name in ours}


def files_of(folder):
    files = sorted((ROOT / folder).rglob("*.py"))
    assert files
    return files


@pytest.mark.parametrize(
    "source",
    [
        "from ...server.pool import Pool",
        "from ... import server",
        "import feedline.server.pool.pool as pool",
        "from feedline import server",
        "def later():\n from ...server import pool",
        "if TYPE_CHECKING:\n from ...server import pool",
        "importlib.import_module('feedline.server.pool.pool')",
        "import_module(f'...server.{name}', __package__)",
        "__import__('feedline.server')",
        "LATER = {'pool': '...server.pool'}",
    ],
)
def test_an_import_is_seen_however_it_is_written(source):
    assert parts_imported_by(source, "feedline.compat.autopatch") == {"server"}


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_a_package_imports_only_those_below_it(folder):
    for file in files_of(folder):
        package = ".".join(["feedline", *file.parent.relative_to(ROOT).parts])
        assert parts_imported_by(file.read_text(), package) <= {folder, *MAY_IMPORT[folder]}, file


def test_every_package_has_an_import_rule():
    assert {marker.parent.name for marker in ROOT.glob("*/__init__.py")} == {*MAY_IMPORT, "cli"}


def test_the_service_reaches_the_compiler_and_compat_only_through_the_registry():
    """The registry imports neither. `feedline/_wiring.py` fills it in."""
    for folder in SERVICE | FOUNDATIONS:
        assert MAY_IMPORT[folder] <= SERVICE | FOUNDATIONS, folder


def test_the_quirks_that_every_folder_may_use_are_cheap_to_load():
    assert not parts_imported_by((ROOT / "system/registry.py").read_text(), "feedline.system")
    script = "import sys; before = {*sys.modules}; import feedline; print(*{*sys.modules} - before)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert {name.partition(".")[0] for name in loaded} <= {"feedline", *sys.stdlib_module_names}
    assert {name for name in loaded if ".compat." in name} == {
        "feedline.compat.quirks",
        "feedline.compat.warning",
    }


STANDARD_PRIVATE_NAMES = {
    *("_asdict", "_fields", "_replace"),  # A named tuple's.
    *("_exit", "_getframe", "_run_exitfuncs", "_at_fork_reinit", "_slotnames", "_initializing", "_inst"),
    *("_SimpleCData", "_type_", "_wrapper"),  # Of ctypes, and of the values that multiprocessing shares.
}


def private_names_in(tree):
    """The attributes with one leading underscore that it uses, by a dot, `getattr` or `vars`."""
    for node in ast.walk(tree):
        match node:
            case (
                ast.Attribute(attr=name)
                | ast.Call(ast.Name("getattr" | "hasattr" | "setattr"), [_, ast.Constant(str(name)), *_])
                | ast.Subscript(ast.Call(ast.Name("vars")), ast.Constant(str(name)))
            ) if re.match("_[^_]", name):
                yield name


def members_in(tree):
    """The names that its classes define. A module's own private names are not for others to read."""
    for kind in (node for node in ast.walk(tree) if isinstance(node, ast.ClassDef)):
        for node in kind.body:
            match node:
                case ast.FunctionDef(name) | ast.AsyncFunctionDef(name):
                    yield name
                case ast.AnnAssign(ast.Name(name)) | ast.Assign([ast.Name(name)]):
                    yield name
        for node in ast.walk(kind):
            match node:
                case ast.Attribute(ast.Name("self" | "cls"), name, ast.Store()):
                    yield name


@pytest.mark.parametrize(
    "source",
    ["a._b", "a._b = 1", "getattr(a, '_b', None)", "vars(a)['_b']", "def _b(a): return a._b.__doc__"],
)
def test_a_private_name_is_seen_however_it_is_used(source):
    tree = ast.parse(f"class A:\n def f(self): self._own = self._own\n{source}")
    assert set(private_names_in(tree)) - set(members_in(tree)) == {"_b"}


def test_only_compat_uses_other_libraries_private_names():
    folders = {*MAY_IMPORT, "api", "cli"} - {"compat"}
    trees = {file: ast.parse(file.read_text()) for folder in folders for file in files_of(folder)}
    ours = {name for tree in trees.values() for name in members_in(tree)}
    used = {
        (name, file) for file, tree in trees.items() for name in private_names_in(tree) if name not in ours
    }
    assert not {(name, file) for name, file in used if name not in STANDARD_PRIVATE_NAMES}
    assert {name for name, _ in used} == STANDARD_PRIVATE_NAMES  # So that the list stays short.


def cycle_among(sources):
    """A cycle of imports among these modules, lazy and type-only ones included, or None."""
    modules = {name.removesuffix(".__init__"): name for name in sources}

    def module_of(name):
        while name and name not in modules:
            name = name.rpartition(".")[0]
        return name

    graph = {}
    for module, name in modules.items():
        imported = (resolve_name(each, name.rpartition(".")[0]) for each in imports_in(sources[name]))
        graph[module] = set(map(module_of, imported)) - {"", module}
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return None


def test_there_is_no_import_cycle():
    assert cycle_among({"p.a": "from .b import B", "p.b": "def later():\n from . import a"})
    sources = {
        ".".join(["feedline", *file.relative_to(ROOT).with_suffix("").parts]): file.read_text()
        for folder in [*MAY_IMPORT, "cli"]
        for file in files_of(folder)
    }
    assert cycle_among(sources) is None


def test_the_module_that_defines_a_job_loads_few_others():
    script = "import sys, feedline.job.spec; print(*(name for name in sys.modules if 'feedline.' in name))"
    assert len(subprocess.check_output([sys.executable, "-c", script]).split()) < 19


def test_no_folder_holds_more_than_20_python_files():
    for top in [*MAY_IMPORT, "api", "benchmarks", "cli", "deploy", "examples", "scripts", "tests"]:
        folders = Counter(file.parent for file in files_of(top))
        assert not {folder: count for folder, count in folders.items() if count > 20}


def test_no_module_path_of_feedlines_own_is_written_in_a_string():
    """A rename would miss it. Messages may name public classes, whose paths are fixed."""
    module_path = re.compile(rf"feedline\.({'|'.join([*MAY_IMPORT, 'cli'])})\.[a-z_]+")
    for folder in [*MAY_IMPORT, "api", "cli"]:
        for file in set(files_of(folder)) - {OUTSIDE_THE_PACKAGE}:
            assert not module_path.search(file.read_text()), file


@pytest.mark.parametrize("folder", [*MAY_IMPORT, "api", "cli"])
def test_feedline_imports_itself_relatively(folder):
    for file in set(files_of(folder)) - {OUTSIDE_THE_PACKAGE}:
        assert "feedline" not in {name.partition(".")[0] for name in imports_in(file.read_text())}, file


def test_the_numpy_loader_and_the_command_import_no_framework(tmp_path):
    source = f"""
        import sys

        import numpy as np

        import feedline.cli.main
        import feedline.gluon.transforms
        from feedline import *
        from feedline.sources import *
        from feedline.transforms import *

        dataset = ArrayDataset(np.zeros((2, 8, 8, 3), np.uint8))
        for workers in (0, 1):
            print(len(list(DataLoader(dataset, num_workers=workers))))
        print(*{FRAMEWORKS} & set(sys.modules))
    """
    assert run_script(tmp_path, source).split() == ["2", "2"]


WATCH_FOR_UNPICKLING = """
import os, pickle, sys

def watched(load):
    return lambda *arguments, **options: note() or load(*arguments, **options)

def note():
    os.write(2, b"[unpickled by %d]" % os.getpid())

pickle.load, pickle.loads = watched(pickle.load), watched(pickle.loads)
sys.addaudithook(lambda event, _: event == "pickle.find_class" and note())
"""


def test_only_workers_unpickle(cluster, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(WATCH_FOR_UNPICKLING)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    server = cluster.serve(workers=1)  # A dispatcher and a pool.
    for transport in ("auto", "tcp", "relay"):
        monkeypatch.setenv("FEEDLINE_TRANSPORT", transport)
        with DataLoader([np.ones(1 << 14), np.ones(1)], **cluster.arguments) as loader:
            assert [batch.sum() for batch in loader] == [1 << 14, 1]
    unpicklers = set(re.findall(r"\[unpickled by (\d+)\]", server.log.read_text()))
    assert unpicklers
    assert str(server.pid) not in unpicklers


def test_loading_in_process_needs_no_module_that_only_posix_has():
    script = """
import sys
sys.modules.update(dict.fromkeys(["fcntl", "termios", "uvloop"]))
import feedline, feedline.sources
print([batch.tolist() for batch in feedline.DataLoader(range(3), batch_size=2)])
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[[0, 1], [2]]\n"
