"""The dispatcher, pools and worker processes."""
