"""One program, run by Python and by `feedline run`, must give the same results."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from cluster import FEEDLINE

PROGRAM = str(Path(__file__).with_name("adoption_scenarios.py"))
LIMIT_S = 400

pytestmark = pytest.mark.timeout(2 * LIMIT_S)

ADOPTED = [
    "full_name",
    "persistent",
    "attributes_set_late",
    "subclass_with_feedlines_names",
    "endless_subclass",
    "types",
    "copies",
    "loader_inside_a_worker",
    "stream",
    "the_datasets_own_error",
    "the_samplers_own_error",
    "sampler_with_a_state_of_its_own",
    "replacements_that_no_sample_meets",
    "dataset_that_ends_the_epoch",
    "two_epochs_at_once",
    "forked_rank",
    "spawned_rank",
]
REFUSED = {
    "unpicklable": "dataset.lock (a lock) cannot be sent to the workers",
    "unpicklable_stream": "dataset.values (a generator) cannot be sent to the workers",
    "cannot_be_unpickled": "OSError: the database is open elsewhere",
    "needs_a_fork_half_way": "AttributeError: module 'collections' has no attribute 'OFFSET'",
    "replaced_library_method": "has replaced torch.utils.data.dataset.TensorDataset.__getitem__",
    "replaced_library_function": "has replaced colorsys._v",
    "hashed_strings": "Hashed.__getitem__ calls hash()",
    "changed_global_that_cannot_be_pickled": "adoption_settings.options was changed after import",
    "queue_in_a_module": "only a forked worker can share adoption_settings.queue (a SimpleQueue)",
    "warnings_are_errors": "dataset.guard (a lock)",
    "subclass_with_its_own_iterator": "Own overrides the private _get_iterator",
    "subclass_that_counts_workers": "Watching.__iter__ uses the private _workers",
    "private_part_of_the_iterator": "the program uses its iterator's private _workers",
}


def report(*command):
    done = subprocess.run([*command, PROGRAM], capture_output=True, text=True, timeout=LIMIT_S)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


# One test, because each process of a parallel run would start the program again.
def test_a_program_gives_the_same_results_and_is_warned_once_of_each_loader_that_stays_torchs():
    plain, run = report(sys.executable), report(*FEEDLINE, "run")
    assert plain.keys() == {*ADOPTED, *REFUSED, "no_workers"}
    for name in plain:
        assert run[name]["result"] == plain[name]["result"], name
    for name in ADOPTED:
        assert (run[name]["places"], run[name]["warnings"]) == (["feedline"], []), name
    assert (run["no_workers"]["places"], run["no_workers"]["warnings"]) == (["trainer"], [])
    for name, reason in REFUSED.items():
        assert "torch" in run[name]["places"], name
        [(text, file)] = run[name]["warnings"]
        assert text.startswith("Feedline: this loader stays torch's own, because ") and reason in text, text
        assert file == PROGRAM
