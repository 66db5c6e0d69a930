"""Feedline on a Ray cluster: `with feedline.ray.launch(workers=32) as service: ...`."""

from .server.ray_service import Service, launch

__all__ = ["Service", "launch"]
