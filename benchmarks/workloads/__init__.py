"""Benchmarks of tables, text, video and speech. Run each as `python -m benchmarks.workloads.NAME`."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))  # They share `harness` with the scripts in that folder.
