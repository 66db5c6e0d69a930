"""Feedline behind the frameworks' own loader classes, for programs that do not import it."""
