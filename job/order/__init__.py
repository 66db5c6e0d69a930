"""What the trainer, the workers and the datasets all need to know of an epoch's order."""
