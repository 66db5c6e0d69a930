"""The trainer's side: loaders, their iterators, and their connections."""
