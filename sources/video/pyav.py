"""PyAV, which is optional. Only code that is about to read a video imports this module."""

try:
    import av
    from av.video.reformatter import VideoReformatter
except ImportError as error:
    raise ImportError(
        f'reading video needs PyAV, which the extra "video" installs: pip install ".[video]" ({error})'
    ) from error

__all__ = ["VideoReformatter", "av"]
