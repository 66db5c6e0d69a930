"""What travels between trainers, dispatchers, pools and workers, and how."""
