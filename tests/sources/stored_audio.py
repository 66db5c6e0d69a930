"""Small audio files for tests."""

import io

import numpy as np
import soundfile

FORMATS = {
    "wav": ("WAV", "PCM_16"),
    "flac": ("FLAC", "PCM_16"),
    "mp3": ("MP3", "MPEG_LAYER_III"),
    "ogg": ("OGG", "VORBIS"),
    "opus": ("OGG", "OPUS"),
}


def sound(seconds, rate=16000, channels=1, seed=0):
    """A rising tone in noise, so that no two stretches or channels are alike."""
    times = np.arange(round(seconds * rate))[:, None] / rate
    tone = 0.3 * np.sin(2 * np.pi * (200 + 50 * seed + 90 * np.arange(channels) + 40 * times) * times)
    return (tone + np.random.default_rng(seed).normal(0, 0.02, tone.shape)).astype(np.float32)


def encoded(samples, rate=16000, suffix="wav", **options):
    file, (container, subtype) = io.BytesIO(), FORMATS[suffix]
    soundfile.write(file, samples, rate, **{"format": container, "subtype": subtype, **options})
    return file.getvalue()


def write_audio(path, seconds=0.1, rate=16000, channels=1, seed=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(encoded(sound(seconds, rate, channels, seed), rate, path.suffix[1:].lower()))
    return path


def write_manual_speech(root):
    """The files that the manual's examples name."""
    for number, name in enumerate(["ann/1.flac", "ann/2.wav", "bob/1.mp3", "bob/2.ogg"]):
        write_audio(root / "speech" / name, 0.5 * (number + 1), seed=number)
    (root / "speech.csv").write_text("path,text\nspeech/ann/1.flac,Good morning.\nspeech/bob/1.mp3,Hello.\n")
