"""Samplers and shuffles, which say what samples come in which order, and each rank's share of them."""
