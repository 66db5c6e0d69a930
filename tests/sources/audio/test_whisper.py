"""`LogMel` and the example that transcribes, against transformers."""

import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from stored_audio import sound, write_audio

from feedline.transforms import Compose, LogMel

EXAMPLE = Path(__file__).parents[3] / "examples" / "transcribe.py"
TIMES = np.arange(32000) / 16000
WAVEFORMS = {
    "noisy": sound(2.003)[:, 0],
    "tone": np.sin(2 * np.pi * 440 * TIMES).astype(np.float32),
    "faint": sound(1)[:, 0] * 1e-5,
    "float64": sound(0.1)[:, 0].astype(np.float64),
    "silent": np.zeros(5000, np.float32),
    **{
        f"{length} samples": sound(length / 16000)[:, 0]
        for length in (0, 1, 159, 201, 479_700, 479_900, 490_000)
    },
}


def whispers(waveform, *, n_mels=80, n_fft=400, hop=160, **options):
    from transformers import WhisperFeatureExtractor

    extractor = WhisperFeatureExtractor(n_mels, hop_length=hop, n_fft=n_fft)
    return extractor(waveform, sampling_rate=16000, **options).input_features[0]


def assert_close(ours, theirs):
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-4, strict=True)


@pytest.mark.parametrize("n_mels", [80, 128])
@pytest.mark.parametrize("name", WAVEFORMS)
def test_padded_features_are_whispers(name, n_mels):
    assert_close(LogMel(n_mels, pad_to=480_000)(WAVEFORMS[name]), whispers(WAVEFORMS[name], n_mels=n_mels))


@pytest.mark.parametrize("options", [{}, {"n_mels": 40, "n_fft": 512, "hop": 128}, {"n_fft": 401}])
@pytest.mark.parametrize("length", [330, 3200, 3300])
def test_features_without_padding_are_whispers(length, options):
    waveform = WAVEFORMS["noisy"][:length]
    assert_close(LogMel(**options)(waveform), whispers(waveform, padding="longest", **options))


def test_padding_is_never_transformed(monkeypatch):
    counts, rfft = [], np.fft.rfft
    monkeypatch.setattr(np.fft, "rfft", lambda frames: counts.append(len(frames)) or rfft(frames))
    assert LogMel(pad_to=480_000)(WAVEFORMS["tone"]).shape == (80, 3000)
    assert 200 <= sum(counts) < 205


def test_it_takes_a_tensor_in_a_compose_and_audio_shorter_than_a_window():
    features = Compose([torch.from_numpy, LogMel()])(WAVEFORMS["tone"])
    assert torch.equal(features, torch.from_numpy(LogMel()(WAVEFORMS["tone"])))
    assert [LogMel()(np.ones(length)).shape[1] for length in (0, 159, 160)] == [0, 0, 1]


def test_wrong_arguments_are_explained():
    for waveform in (np.zeros(400, np.int16), np.zeros((400, 2))):
        with pytest.raises(ValueError, match="mono waveform of floats"):
            LogMel()(waveform)
    for options, fault in (({"pad_to": 30}, "in samples"), ({"hop": 0}, "hop must be a positive integer")):
        with pytest.raises(ValueError, match=fault):
            LogMel(**options)


def test_the_example_gives_the_text_that_whispers_own_extractor_does(tmp_path, monkeypatch, capsys):
    from transformers import WhisperConfig, WhisperForConditionalGeneration, WhisperTokenizer

    words = ["<|endoftext|>", "<|startoftranscript|>", *"abcdefghijklmnopqrstuvwxyz"]
    tokenizer = WhisperTokenizer(vocab={word: number for number, word in enumerate(words)}, merges=[])
    sizes = {"layers": 1, "attention_heads": 1, "ffn_dim": 16}
    config = WhisperConfig(
        **{f"{part}_{name}": size for part in ("encoder", "decoder") for name, size in sizes.items()},
        **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], 0),
        decoder_start_token_id=1,
        begin_suppress_tokens=None,
        vocab_size=len(words),
        d_model=16,
        max_target_positions=24,
        init_std=1.0,  # Large weights make an untrained model's text depend on what it hears.
    )
    torch.manual_seed(0)
    model = WhisperForConditionalGeneration(config).eval()
    model.save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    paths = [write_audio(tmp_path / "speech" / f"{seed}.flac", 1 + 4 * seed, seed=seed) for seed in range(3)]

    arguments = [EXAMPLE, tmp_path / "speech", "--model", tmp_path / "model", "--workers=0"]
    monkeypatch.setattr(sys, "argv", list(map(str, arguments)))
    runpy.run_path(str(EXAMPLE))

    features = np.stack([whispers(soundfile.read(path, dtype="float32")[0]) for path in paths])
    texts = tokenizer.batch_decode(model.generate(torch.from_numpy(features)), skip_special_tokens=True)
    assert len(set(texts)) > 1
    assert capsys.readouterr().out == "".join(
        f"{path}\t{text}\n" for path, text in zip(paths, texts, strict=True)
    )


def test_a_sample_rate_is_not_taken_for_a_number_of_bands():
    with pytest.raises(ValueError, match="not a sample rate"):
        LogMel(16000)
