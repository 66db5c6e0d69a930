import io
import os
import struct

import numpy as np
import pytest
import soundfile
import soxr
from stored_audio import FORMATS, encoded, sound

from feedline.sources.audio import decoding
from feedline.sources.audio.decoding import audio_duration, decode_audio, decode_audio_file, duration_in_head

every_format = pytest.mark.parametrize("suffix", FORMATS)
ID3V2, ID3V1 = b"ID3\4\0\0\0\0\1\0" + bytes(128), b"TAG" + bytes(125)


@pytest.fixture(scope="module")
def files():
    return {suffix: encoded(sound(5), suffix=suffix) for suffix in FORMATS}


def without_xing(mp3):
    return mp3[mp3.index(mp3[:2], 200) :]


@pytest.mark.parametrize(
    ("suffix", "rate", "channels"),
    [
        *[("wav", 8000, 1), ("wav", 44100, 6), ("flac", 16000, 2), ("flac", 96000, 3)],
        *[("mp3", 48000, 2), ("mp3", 22050, 1), ("mp3", 8000, 1), ("ogg", 44100, 2), ("opus", 48000, 2)],
    ],
)
def test_a_waveform_is_the_resampled_mean_of_the_channels(suffix, rate, channels, monkeypatch):
    monkeypatch.setattr(decoding, "_VALUES_AT_ONCE", 3000)  # The seams between blocks must not show.
    data = encoded(sound(0.5, rate, channels), rate, suffix)
    samples, _ = soundfile.read(io.BytesIO(data), dtype="float32", always_2d=True)
    waveform = decode_audio(memoryview(data), 16000)
    assert (waveform.dtype, waveform.shape, waveform.flags.writeable) == (np.float32, (8000,), True)
    np.testing.assert_allclose(waveform, soxr.resample(samples.mean(1), rate, 16000), atol=1e-6)
    assert audio_duration(data) == 0.5
    assert duration_in_head(data[:1000], len(data)) == (None if data.startswith(b"Ogg") else 0.5)


@every_format
def test_a_file_that_is_cut_anywhere_is_refused(files, suffix):
    data, descriptors = files[suffix], len(os.listdir("/dev/fd"))
    # A cut between two pages or frames leaves none of them broken.
    mark = {"wav": b"data", "flac": b"\xff\xf8", "mp3": data[:2]}.get(suffix, b"OggS")
    between = data.rindex(mark) + (suffix == "opus")  # Android's whole recordings end so.
    for size in [*range(0, 60, 3), *range(60, len(data), len(data) // 11), between, len(data) - 1]:
        with pytest.raises(ValueError, match=r"empty|cut short|damaged|no audio"):
            decode_audio(data[:size], 16000)
    assert len(os.listdir("/dev/fd")) == descriptors


@pytest.mark.parametrize("suffix", ["flac", "mp3", "ogg", "opus"])
def test_a_hole_anywhere_is_refused(files, suffix):
    data = files[suffix]
    for at in np.linspace(0, len(data) - 1000, 14).astype(int):
        for filler in (bytes(1000), b""):
            with pytest.raises(ValueError, match=r"cut short|damaged"):
                decode_audio(data[:at] + filler + data[at + 1000 :], 16000)


def test_what_holds_no_usable_audio_is_refused(files):
    for data, fault in [
        (b"<html>404</html>" * 9, "is not WAV, FLAC, MP3 or Ogg"),
        (encoded(sound(0)), "no audio"),
        (encoded(np.array([0, np.nan]), subtype="FLOAT"), "not finite"),
        (files["wav"][:40] + struct.pack("<I", 2048) + files["wav"][44:], "only the first 2,048"),
        (encoded(sound(0.1), 1), "1 Hz"),
        (b"\xff\xf5" + files["mp3"][2:], "another kind of MPEG"),
        (files["ogg"] * 2, "several streams"),
        (files["mp3"] + encoded(sound(0.5, 8000), 8000, "mp3"), "sample rate changes"),
        (without_xing(files["mp3"])[:-5], "cut short"),
        (encoded(sound(0.1), format="RF64")[:-2], "cut short"),
        (encoded(sound(0.1), endian="BIG")[:-2], "cut short"),
    ]:
        with pytest.raises(ValueError, match=fault):
            decode_audio(data, 16000)


def test_files_as_other_programs_save_them_read_as_clean_ones(files):
    wav, flac, mp3 = files["wav"], files["flac"], files["mp3"]
    for clean, saved in [
        *[(wav, wav[:40] + struct.pack("<I", size) + wav[44:]) for size in (0xFFFFFFFF, 0x7FFFF000)],
        (wav, wav[:36] + b"note\3\0\0\0abc\0" + wav[36:] + b"id3 \2\0\0\0ab"),
        (flac, flac[:22] + bytes(4) + flac[26:]),  # With no length, as when it is written to a pipe.
        (flac, ID3V2 + flac + ID3V1),
        (mp3, ID3V2 + bytes(9) + mp3 + ID3V1),
        (mp3, mp3 + b"APETAGEX" + np.random.default_rng(0).bytes(30000)),
    ]:
        np.testing.assert_array_equal(decode_audio(saved, 16000), decode_audio(clean, 16000))
        assert audio_duration(saved) == 5
        assert duration_in_head(saved[:2000], len(saved)) in (5, None)


def test_opus_with_no_page_marked_as_the_last_is_read_as_android_records_it(files):
    unmarked = files["opus"][: files["opus"].rindex(b"OggS")]
    waveform = decode_audio(unmarked, 16000)
    assert len(waveform) / 16000 == audio_duration(unmarked) > 3.5
    np.testing.assert_array_equal(waveform, decode_audio(files["opus"], 16000)[: len(waveform)])
    with pytest.raises(ValueError, match="several streams"):
        decode_audio(unmarked * 2, 16000)


def test_an_mp3_is_read_to_its_end_whatever_its_first_frame_suggests(files):
    loud_then_silent = np.concatenate([sound(0.5) * 2, np.zeros((64000, 1), np.float32), sound(0.5)])
    mp3 = encoded(loud_then_silent, suffix="mp3")
    headerless, with_odd_header = without_xing(mp3), mp3[:7] + b"\1" + mp3[8:]
    assert soundfile.info(io.BytesIO(headerless)).duration < 4
    for data, seconds in ((headerless, 5), (with_odd_header, 5), (mp3 + ID3V1 + ID3V2 + files["mp3"], 10)):
        waveform = decode_audio(data, 16000)
        assert seconds <= len(waveform) / 16000 == audio_duration(data) < seconds + 0.3
        assert waveform[-6000:-3000].std() > 0.1
        assert duration_in_head(data[:2000], len(data)) is None


@every_format
def test_a_span_is_that_part_of_the_whole(files, suffix, tmp_path):
    (path := tmp_path / "audio").write_bytes(files[suffix])
    whole = decode_audio(files[suffix], 16000)
    for start, end in [(0, 0.5), (2.001, 2.5), (3.3, 3.4), (4.25, 5.05), (4.99, np.inf)]:
        part = decode_audio_file(str(path), 16000, (start, end))
        np.testing.assert_allclose(part, whole[round(start * 16000) : round(min(end, 5) * 16000)], atol=1e-5)
        np.testing.assert_array_equal(decode_audio(files[suffix], 16000, (start, end)), part)
    for span in [(4, 5.2), (5, np.inf)]:
        with pytest.raises(ValueError, match=r"lasts 5.000 s"):
            decode_audio(files[suffix], 16000, span)
