"""Speech to Whisper's features, padded to 30 s: `AudioFolder` and `LogMel` against the usual dataset.

python -m benchmarks.workloads.speech FOLDER

FOLDER holds FLAC files at 16 kHz, with one folder for each speaker. They are also encoded as 48 kHz MP3, as
Common Voice's are.
"""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any

import harness
import numpy as np
import soundfile
import soxr
import torch
from transformers import WhisperFeatureExtractor

import feedline.torch
from feedline import sources, transforms

RATE, MP3_RATE, BATCH_SIZE, TOLERANCE = 16_000, 48_000, 16, 1e-4


class UsualSpeech(torch.utils.data.Dataset[Any]):
    """soundfile, soxr and transformers' extractor, whose defaults are whisper-tiny's."""

    def __init__(self, files: list[str], labels: list[int]) -> None:
        self.files, self.labels, self.extractor = files, labels, WhisperFeatureExtractor()

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        waveform, rate = soundfile.read(self.files[index], dtype="float32")
        if rate != RATE:
            waveform = soxr.resample(waveform, rate, RATE)
        features = self.extractor(waveform, sampling_rate=RATE).input_features[0]
        return torch.from_numpy(features), self.labels[index]


def write_mp3s(source: Path, destination: Path) -> Path:
    speech = sources.AudioFolder(source, sample_rate=MP3_RATE)
    for path, (waveform, _) in zip(map(Path, speech.files), speech, strict=True):
        (destination / path.parent.name).mkdir(exist_ok=True)
        soundfile.write(destination / path.parent.name / f"{path.stem}.mp3", waveform, MP3_RATE)
    return destination


def compare(title: str, source: Path, samples: int, rounds: int) -> None:
    with harness.linked_folder(source, samples) as folder:
        ours = sources.AudioFolder(folder, transforms.LogMel(pad_to=30 * RATE))
        theirs = UsualSpeech(list(ours.files), ours.labels.tolist())
        rows = {Path(path).resolve(): row for row, path in enumerate(ours.files)}.values()
        difference = max(np.abs(ours[row][0] - theirs[row][0].numpy()).max() for row in rows)
        if not difference <= TOLERANCE:
            raise SystemExit(f"the features of the {title} files differ by {difference:.1e}")
        options = {"shuffle": True, "num_workers": harness.WORKERS, "persistent_workers": True}
        with feedline.torch.DataLoader(ours, BATCH_SIZE, **options) as loader:
            peer = torch.utils.data.DataLoader(theirs, BATCH_SIZE, **options)
            title += f", {ours.durations.mean():.1f} s on average, features within {difference:.0e}"
            harness.race(title, {"Feedline": loader, "torch and WhisperFeatureExtractor": peer}, rounds)


if __name__ == "__main__":
    parser = harness.parser(__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--samples", type=int, default=600, help="in an epoch")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    compare("FLAC", arguments.folder, arguments.samples, arguments.rounds)
    with tempfile.TemporaryDirectory() as temporary:
        mp3s = write_mp3s(arguments.folder, Path(temporary))
        compare("48 kHz MP3", mp3s, arguments.samples, arguments.rounds)
