"""Whisper's log-mel features."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from .core.pictures import is_tensor, tensor_of

SAMPLE_RATE = 16000  # Whisper's, in Hz.

_HIGHEST_HZ = SAMPLE_RATE // 2
_LEAST_POWER = 1e-10  # That of silence.
_LEAST_SHARE = 1e-8  # Every power is raised to at least this share of the largest.
_FRAMES_AT_ONCE = 256  # So many spectra fit in the processor's cache.
# Slaney's mel scale is linear up to a knee, and logarithmic above it.
_KNEE_HZ, _KNEE_MEL, _LOG_STEP = 1000.0, 15.0, np.log(6.4) / 27


@dataclass(frozen=True)
class LogMel:
    """Turn a mono float waveform at 16 kHz into Whisper's features, as float32 (n_mels, samples // hop).

    With `pad_to`, the result is that of the waveform cut, or padded with zeros, to so many samples. Whisper
    takes 480,000. Frames that hold only padding are filled in, and not computed. A tensor gives a tensor.
    """

    n_mels: int = 80
    n_fft: int = 400
    hop: int = 160
    pad_to: int | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not (isinstance(value, int | np.integer) and value > 0) and (name, value) != ("pad_to", None):
                raise ValueError(f"LogMel's {name} must be a positive integer, but got {value!r}")
        if self.n_mels > (frequencies := self.n_fft // 2 + 1):
            raise ValueError(
                f"n_mels={self.n_mels} is more than the {frequencies} frequencies that n_fft={self.n_fft} "
                "gives. LogMel's first argument is the number of mel bands, and not a sample rate"
            )
        if self.pad_to is not None and self.pad_to < self.hop:
            raise ValueError(f"pad_to={self.pad_to} gives no frame: it is in samples, so 30 s is 480_000")

    def __call__(self, waveform: Any) -> Any:
        samples = np.asarray(waveform.numpy(force=True) if is_tensor(waveform) else waveform)
        if samples.ndim != 1 or samples.dtype.kind != "f":
            raise ValueError(
                f"LogMel needs a mono waveform of floats, about -1 to 1, but got {samples.dtype} of shape "
                f"{samples.shape}: average the channels, and divide 16-bit integers by 32768"
            )
        features = np.empty(self.shape_for(len(samples)), np.float32)
        self.write(samples, features)
        return tensor_of(features) if is_tensor(waveform) else features

    def shape_for(self, length: int) -> tuple[int, int]:
        """The shape of the features of so many samples."""
        return self.n_mels, max((self.pad_to or length) - self.n_fft % 2, 0) // self.hop

    def write(self, samples: NDArray[Any], out: NDArray[np.float32]) -> None:
        """Write the features of a 1-D array of floats to `out`, which has their shape."""
        if not out.size:
            return
        samples = samples[: self.pad_to]
        # One window of the padding is enough, as every frame beyond it is silent.
        signal = np.zeros(min(self.pad_to or len(samples), len(samples) + self.n_fft))
        signal[: len(samples)] = samples
        signal = np.pad(signal, self.n_fft // 2, mode="reflect")
        frames = sliding_window_view(signal, self.n_fft)[:: self.hop][: out.shape[1]]
        power = self._mel_power(frames)
        floor = np.float32(max(power.max() * _LEAST_SHARE, _LEAST_POWER))
        _scale(np.maximum(power, floor, out=power), out[:, : len(frames)])
        out[:, len(frames) :] = _scale(floor)

    def _mel_power(self, frames: NDArray[Any]) -> NDArray[np.float32]:
        power = np.empty((self.n_fft // 2 + 1, len(frames)), np.float32)
        for start in range(0, len(frames), _FRAMES_AT_ONCE):
            block = slice(start, start + _FRAMES_AT_ONCE)
            # This is in float64, as float32's rounding would show in the quiet bands beside a loud tone.
            spectra = np.fft.rfft(frames[block] * _window(self.n_fft))
            np.square(np.abs(spectra.astype(np.complex64)).T, out=power[:, block])
        # Each filter covers a few bins. One matrix product would do 40 times the work, on BLAS's threads.
        mels = np.empty((self.n_mels, len(frames)), np.float32)
        for row, (first, weights) in zip(mels, _filters(self.n_mels, self.n_fft), strict=True):
            np.einsum("b,bf->f", weights, power[first : first + len(weights)], out=row)
        return mels


def _scale(power: Any, out: Any = None) -> Any:
    """Whisper's `(log10(power) + 4) / 4`. NumPy's natural logarithm takes a third of the time."""
    return np.add(np.log(power) * np.float32(0.25 / np.log(10)), np.float32(1), out=out)


@lru_cache(8)
def _window(size: int) -> NDArray[Any]:
    """The periodic Hann window."""
    return np.hanning(size + 1)[:-1]


@lru_cache(8)
def _filters(n_mels: int, n_fft: int) -> list[tuple[int, NDArray[np.float32]]]:
    """Triangles of unit area, evenly spaced in mels. Each is its first bin, and its weights from there on."""
    mels = np.linspace(0, _KNEE_MEL + np.log(_HIGHEST_HZ / _KNEE_HZ) / _LOG_STEP, n_mels + 2)
    corners = _KNEE_HZ * np.where(mels < _KNEE_MEL, mels / _KNEE_MEL, np.exp(_LOG_STEP * (mels - _KNEE_MEL)))
    bins, filters = np.linspace(0, _HIGHEST_HZ, n_fft // 2 + 1), []
    for low, middle, high in sliding_window_view(corners, 3):
        first, end = np.searchsorted(bins, [low, high]).tolist()
        weights = np.interp(bins[first:end], [low, middle, high], [0, 2 / (high - low), 0])
        filters.append((first, weights.astype(np.float32)))
    return filters
