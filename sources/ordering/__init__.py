"""How a Mix takes turns between datasets, and how a shuffle keeps to blocks and to those turns."""
