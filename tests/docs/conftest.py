import sys
from pathlib import Path

# For `command_line` and `storage_servers`.
sys.path += [str(Path(__file__).parents[1] / folder) for folder in ("ops", "sources")]
