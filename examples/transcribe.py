"""Transcribe a folder or a list of WAV, FLAC, MP3 or Ogg files with Whisper.

python examples/transcribe.py FOLDER

It needs the `audio` extra and `pip install transformers`, and downloads the model from huggingface.co.
"""

import argparse
import sys

import torch
from transformers import WhisperForConditionalGeneration, WhisperTokenizer

from feedline import sources, transforms
from feedline.torch import DataLoader

SECONDS, SAMPLE_RATE = 30, 16_000  # What Whisper hears at once.

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder")
parser.add_argument("--model", default="openai/whisper-tiny", help="a name on the Hub, or a folder")
parser.add_argument("--language", help="such as en; without it, the model guesses")
parser.add_argument("--address", help="a running `feedline serve`; without it, private workers")
parser.add_argument("--workers", type=int, default=2)
options = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
model = WhisperForConditionalGeneration.from_pretrained(options.model).to(device).eval()
tokenizer = WhisperTokenizer.from_pretrained(options.model)

log_mel = transforms.LogMel(model.config.num_mel_bins, pad_to=SECONDS * SAMPLE_RATE)
dataset = sources.AudioFolder(options.folder, log_mel, SAMPLE_RATE)
if too_long := (dataset.durations > SECONDS).sum():
    print(f"only the first {SECONDS} s are transcribed of {too_long} longer files", file=sys.stderr)
loader = DataLoader(dataset, batch_size=8, num_workers=options.workers, address=options.address)

files = iter(dataset.files)
for features, _ in loader:
    tokens = model.generate(features.to(device, model.dtype), language=options.language)
    for text in tokenizer.batch_decode(tokens, skip_special_tokens=True):
        print(f"{next(files)}\t{text.strip()}")
