import csv
import json
import pickle
import sys
from functools import partial

import numpy as np
import pytest
import soundfile
import torch
from storage_servers import web_server
from stored_audio import write_audio

import feedline.torch
from feedline import DataLoader, pad_collate
from feedline.sources import AudioFolder
from feedline.sources.audio import decoding, durations
from feedline.transforms import Compose, LogMel

NAMES = ["cat/0.wav", "cat/1.FLAC", "cat/more/2.mp3", "dog/3.ogg", "dog/4.opus", "dog/5.wav"]
SECONDS = [0.1, 0.2, 0.3, 0.4, 0.5, 3.0]
SENTENCES = ['"Hello," she said; twice.', '"Stop."', "", "naïve 日本語", '5" of rain', "None"]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("audio")
    for seed, (name, seconds) in enumerate(zip(NAMES, SECONDS, strict=True)):
        write_audio(root / name, seconds, (16000, 48000)[seed % 2], seed % 3 % 2 + 1, seed)
    (root / "cat" / "._0.wav").write_bytes(b"junk")
    return root


def listed(root, folder, name, text, **options):
    (folder / name).write_text(text, encoding="utf-8", newline="")
    return AudioFolder(folder / name, audio_root=root, **options)


def as_json_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def unpadded(loader):
    for (values, lengths), labels in loader:
        for row, length, label in zip(np.asarray(values), lengths.tolist(), labels, strict=True):
            yield row[..., :length], label


def assert_same(samples, expected):
    for (values, label), (other_values, other_label) in zip(samples, expected, strict=True):
        np.testing.assert_array_equal(values, other_values)
        assert label == other_label


def test_class_folders_give_waveforms_and_numbers(root):
    dataset = pickle.loads(pickle.dumps(AudioFolder(root, sample_rate=8000)))
    assert dataset.classes == ["cat", "dog"]
    assert [(len(wave) / 8000, label) for wave, label in dataset] == [
        *zip(SECONDS, [0, 0, 0, 1, 1, 1], strict=True)
    ]
    assert dataset.durations.tolist() == SECONDS
    np.testing.assert_array_equal(
        AudioFolder(root)[-6][0], soundfile.read(root / NAMES[0], dtype="float32")[0]
    )
    with pytest.raises(IndexError):
        dataset[6]
    dataset.transform, dataset.targets = len, np.arange(6) / 2
    assert dataset[1] == (1600, 0.5)


def test_a_flat_folder_has_no_labels_and_files_beside_classes_are_not_lost_in_silence(root):
    assert [label for _, label in AudioFolder(root / "dog")] == [-1] * 3
    with pytest.warns(UserWarning, match="skipped 2 audio files") as caught:
        assert len(AudioFolder(root / "cat")) == 1
    assert caught.pop(UserWarning).filename == __file__


@pytest.mark.parametrize("delimiter", [",", "\t", ";"])
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_a_quoted_table_gives_its_transcripts(root, tmp_path, delimiter, quoting):
    for sentences in (SENTENCES, [*SENTENCES[:5], "two\nlines"]):
        with open(tmp_path / "list.csv", "w", newline="", encoding="utf-8-sig") as file:
            writer = csv.writer(file, delimiter=delimiter, quoting=quoting)
            writer.writerows([("file_name", "transcription"), *zip(NAMES, sentences, strict=True)])
        assert [text for _, text in AudioFolder(tmp_path / "list.csv", audio_root=root)] == sentences


@pytest.mark.parametrize("sentences", [SENTENCES, ['"Stop."', "Go."], ['"Open', 'and shut"']])
def test_common_voice_keeps_its_quotation_marks_and_its_clips_are_found(root, tmp_path, sentences):
    (tmp_path / "clips").symlink_to(root)
    rows = [f"c0ffee\t{name}\t{text}\t2\t\t\n" for name, text in zip(NAMES, sentences, strict=False)]
    header = "client_id\tpath\tsentence\tup_votes\tage\tsegment\n"
    (tmp_path / "train.tsv").write_text("".join([header, *rows]), encoding="utf-8")
    assert [text for _, text in AudioFolder(tmp_path / "train.tsv")] == sentences


def test_ljspeech_gives_its_normalised_text(tmp_path):
    for name in ("LJ001-0001", "LJ001-0002"):
        write_audio(tmp_path / "wavs" / f"{name}.wav")
    rows = 'LJ001-0001|"In 1, she said|"In one, she said\r\nLJ001-0002|"No."|"No."\r\n'
    (tmp_path / "metadata.csv").write_text(rows)
    assert [text for _, text in AudioFolder(tmp_path)] == ['"In one, she said', '"No."']


def test_librispeech_gives_its_speakers_or_its_transcripts(tmp_path):
    for name in ("19/198/19-198-0000", "19/198/19-198-0001", "26/495/26-495-0000"):
        write_audio(tmp_path / f"{name}.flac")
    (tmp_path / "19/198/19-198.trans.txt").write_text("19-198-0001 IT'S TWO\n19-198-0000 ONE\n")
    assert AudioFolder(tmp_path).labels.tolist() == [0, 0, 1]
    with pytest.raises(FileNotFoundError, match=r"no file .*26-495\.trans\.txt"):
        AudioFolder(tmp_path, transcripts=True)
    (last := tmp_path / "26/495/26-495.trans.txt").write_text("26-495-0001 FOUR\n")
    with pytest.raises(ValueError, match="no line for 26-495-0000"):
        AudioFolder(tmp_path, transcripts=True)
    last.write_text("26-495-0000 THREE\n")
    assert [text for _, text in AudioFolder(tmp_path, transcripts=True)] == ["ONE", "IT'S TWO", "THREE"]


def test_a_folder_with_hugging_faces_metadata_is_read_by_it(tmp_path):
    write_audio(tmp_path / "data" / "a.wav")
    (tmp_path / "metadata.jsonl").write_text(as_json_lines([{"file_name": "data/a.wav", "text": "12"}]))
    assert [text for _, text in AudioFolder(tmp_path)] == ["12"]


@pytest.mark.parametrize(
    ("name", "text", "options", "label"),
    [
        ("a.json", '{"audio_filepath": "cat/0.wav", "duration": 0.05, "text": "a\u2028b"}', {}, "a\u2028b"),
        ("a.jsonl", '{"audio": {"path": "cat/0.wav"}, "label": 3, "text": "_"}', {}, 3),
        ("a.jsonl", '{"audio_filepath": "cat/0.wav", "duration": 0.1}', {}, -1),
        ("a.csv", "wav,text,who\ncat/0.wav,hi,ann", {"label_column": "who"}, 0),
        ("a.csv", "wav,text,class\ncat/0.wav,hi,ann", {"classes": ["bob", "ann"]}, 1),
        ("a.csv", "wav,zh\ncat/0.wav,你好", {"text_column": "zh"}, "你好"),
        ("a.txt", "cat/0.wav|Well, how are you?", {}, "Well, how are you?"),
        ("a.txt", "cat/0.wav\thow are you", {}, "how are you"),
        ("a.csv", 'path,text,age\ncat/0.wav,"Well, no"', {}, "Well, no"),
        ("a.csv", 'path,text\ncat/0.wav,"No" she said', {}, '"No" she said'),
        ("a.txt", "cat/0.wav 4", {}, 4),
        ("a.csv", "cat/0.wav 4", {}, 4),
        ("a.csv", "cat/0.wav,今天天气很好", {}, "今天天气很好"),
        ("a.csv", "cat/0|Hello", {}, "Hello"),
        ("a.csv", 'cat/0|"1 ""a"""|"one ""a"""', {}, 'one "a"'),
        ("a.txt", "cat/0.wav|12|Hello", {}, "Hello"),
        ("a.txt", "cat/0.wav|Hello|12", {}, "Hello"),
        ("a.csv", "id|text\ncat/0|Hello", {}, "Hello"),
        ("a.txt", "cat\\0.wav", {"classes": ["dog", "cat"]}, 1),
        ("a.txt", "cat/0.wav", {}, -1),
    ],
)
def test_other_lists(root, tmp_path, name, text, options, label):
    assert_same(listed(root, tmp_path, name, text, **options), [(AudioFolder(root)[0][0], label)])


@pytest.mark.parametrize(
    ("name", "text", "fault"),
    [
        ("a.jsonl", '{"path": "cat/0.wav", "text": "a"}\n\n{"path": "ca', "line 3: expected JSON Lines"),
        ("a.jsonl", '{"path": "cat/0.wav"}\n{"path": "cat/0.wav", "text": "a"}', "line 1: it has no value"),
        ("a.jsonl", "\n", "lists no audio files"),
        ("a.csv", "path,text\ncat/0.wav,well, no", "line 2: expected 2 columns"),
        ("a.csv", "path,speaker\ncat/0.wav,ann", "label_column="),
        ("a.csv", "path,start,end\ncat/0.wav,2,1", "line 2: the span ends at 1 s"),
        ("a.csv", "path,start,end\ncat/0.wav,-1,1", "line 2: '-1' is not a time"),
        ("a.csv", "path,text\nnowhere.wav,a", "pass audio_root="),
        ("a.csv", "cat/0|a|b\ncat/0|a", "line 2: expected 3 columns"),
        ("a.csv", "path,text,start_ms,end_ms\ncat/0.wav,a,0,50", "'start_ms' .* not in seconds"),
        ("a.csv", "path,text,clip_start,clip_end\ncat/0.wav,a,0,1", "'clip_start' seems to begin a span"),
        ("a.csv", "path,text,start,length\ncat/0.wav,a,0,1", "'length' seems to give the other end"),
        ("a.csv", "path,text,start_ms,end\ncat/0.wav,a,0,1", "'start_ms' seems to give the other end"),
        ("a.csv", "path,text,from,to\ncat/0.wav,a,0,1", "'from' seems to begin a span"),
        ("a.csv", "path,text,from_s,to_s\ncat/0.wav,a,0,1", "'from_s' seems to begin a span"),
        ("a.csv", "path,text,time_from,time_to\ncat/0.wav,a,0,1", "'time_from' seems to begin a span"),
        ("a.csv", 'path,start,end\ncat/0.wav,0,"1,200"', "line 2: the time '1,200' may mean 1200 or 1.200"),
        ("a.jsonl", '{"path": "cat/0.wav", "caption": ["a", "b"]}', "line 1: its 'caption' is a list"),
    ],
)
def test_a_bad_list_is_refused_with_its_line(root, tmp_path, name, text, fault):
    with pytest.raises((ValueError, FileNotFoundError), match=fault):
        listed(root, tmp_path, name, text)


@pytest.mark.parametrize("cache", [None, "encoded"])
def test_a_list_may_give_spans(root, tmp_path, cache):
    rows = [{"offset": 0.5, "duration": 1}, {"offset": 2}, {"duration": 0.25}]
    nemo = as_json_lines({"audio_filepath": NAMES[5], "text": "a", **row} for row in rows)
    table = f"path;text;start;end\n{NAMES[5]};a;0,5;00:01.5\n{NAMES[5]};a;2,000;\n{NAMES[5]};a;;.25"
    whole, _ = AudioFolder(root, sample_rate=48000)[5]
    for name, text in (("a.json", nemo), ("a.csv", table)):
        dataset = listed(root, tmp_path, name, text, sample_rate=48000)
        assert dataset.durations.tolist() == [1, 1, 0.25]
        loader = DataLoader(dataset, 3, collate_fn=pad_collate, cache=cache)
        assert_same(unpadded(loader), [(whole[24000:72000], "a"), (whole[96000:], "a"), (whole[:12000], "a")])


def test_loaders_give_the_datasets_own_samples(root, anywhere):
    speech = AudioFolder(root, Compose([np.negative, LogMel()]))
    dataset = torch.utils.data.ConcatDataset(
        [torch.utils.data.Subset(speech, [4, 1]), AudioFolder(root, LogMel())]
    )
    with DataLoader(dataset, 3, collate_fn=pad_collate, **anywhere) as loader:
        assert_same(unpadded(loader), dataset)
        assert "fused: reading, decoding, resampling, LogMel" in loader.explain()


@pytest.mark.parametrize("workers", [0, 1])
def test_padded_features_are_written_straight_into_the_batch(root, workers):
    dataset = AudioFolder(root, LogMel(pad_to=8000))
    for labels, stacks in ((dataset.labels, True), (np.ones(6, np.float32), False)):
        dataset.targets = labels
        with feedline.torch.DataLoader(dataset, 4, num_workers=workers) as loader:
            assert ("fused: collation" in loader.explain()) == stacks
            expected = list(torch.utils.data.DataLoader(dataset, 4))
            torch.testing.assert_close(list(loader), expected, rtol=0, atol=0)


def test_a_function_over_the_dataset_keeps_its_cache_and_its_draws(root):
    dataset = AudioFolder(root, with_noise).transform_first(with_noise).transform(lambda x, y: (x[:9], -y))
    epochs = []
    for loader in (
        torch.utils.data.DataLoader(dataset, 4),
        *[feedline.torch.DataLoader(dataset, 4, cache="encoded")] * 2,
    ):
        torch.manual_seed(0)
        epochs.append(list(loader))
        torch.testing.assert_close(epochs[-1], epochs[0], rtol=0, atol=0)
    assert loader.stats()["cache_hits"] == 6


def test_torchs_loader_and_feedlines_give_the_same_tensors(root):
    options = {"batch_size": 4, "shuffle": True, "collate_fn": partial(pad_collate, framework="torch")}
    epochs = []
    for kind in (torch.utils.data.DataLoader, feedline.torch.DataLoader):
        torch.manual_seed(0)
        epochs.append(list(kind(AudioFolder(root, with_noise), num_workers=1, **options)))
    torch.testing.assert_close(*epochs, rtol=0, atol=0)
    assert isinstance(epochs[1][0][0].lengths, torch.Tensor)


def with_noise(waveform):
    return waveform + torch.rand(len(waveform)).numpy()


def test_ranks_share_an_epoch_and_a_checkpoint_resumes_it(root):
    def make(**options):
        return DataLoader(AudioFolder(root), 1, shuffle=True, seed=3, collate_fn=pad_collate, **options)

    first, second = make(), make()
    batches = iter(first)
    next(batches)
    second.load_state_dict(first.state_dict())
    assert_same(unpadded(second), unpadded(batches))
    shares = [unpadded(make(rank=rank, world_size=2)) for rank in (0, 1)]
    assert sorted(len(wave) / 16000 for share in shares for wave, _ in share) == SECONDS


def test_bad_files_are_named_and_can_be_skipped(tmp_path):
    paths = [write_audio(tmp_path / f"{number}.wav") for number in range(3)]
    paths[0].write_bytes(b"")
    paths[1].write_bytes(paths[1].read_bytes()[:-100])
    dataset = AudioFolder(tmp_path)
    with pytest.raises(OSError, match=r"1\.wav: it is cut short"):
        dataset[1]
    with pytest.raises(OSError, match=r"0\.wav: it is empty"):
        list(DataLoader(dataset))
    with pytest.warns(UserWarning, match=r"2 of the audio files .*0\.wav"):
        assert dataset.durations.tolist() == [0, 0, 0.1]
    loader = DataLoader(dataset, 3, on_error="skip")
    assert [len(labels) for _, labels in loader] == [1]
    assert len(loader.stats()["bad_samples"]) == 2


@pytest.mark.parametrize("names", ["onset,offset", "Start Time (s),End Time (s)", "onset_s,offset_s"])
def test_other_names_for_the_ends_of_a_span(root, tmp_path, names):
    dataset = listed(root, tmp_path, "a.csv", f"filename,{names},label\n{NAMES[5]},0.5,1.5,dog\n")
    dataset.sample_rate = 48000
    np.testing.assert_array_equal(dataset[0][0], AudioFolder(root, sample_rate=48000)[5][0][24000:72000])


def test_log_mel_is_never_given_another_rate(root):
    for transform in (LogMel(), Compose([LogMel(), np.negative])):
        with pytest.raises(ValueError, match="LogMel needs audio at 16000 Hz"):
            AudioFolder(root, transform, 48000)
    dataset = AudioFolder(root, Compose([lambda wave: wave[::3], LogMel()]), 48000)
    assert dataset[0][0].shape == (80, 10)
    dataset.transform = LogMel()
    with pytest.raises(ValueError, match="LogMel needs audio at 16000 Hz"):
        list(DataLoader(dataset))


def test_what_is_assigned_replaces_what_the_list_gave(root, tmp_path):
    dataset = listed(root, tmp_path, "a.csv", f"path,text\n{NAMES[0]},Hello.\n")
    assert (dataset.durations.tolist(), dataset[0][1]) == (SECONDS[:1], "Hello.")
    dataset.files, dataset.targets = [str(root / NAMES[1])], [7]
    assert (dataset.durations.tolist(), dataset[0][1]) == (SECONDS[1:2], 7)
    with pytest.raises(ValueError, match="expected 1 labels"):
        dataset.targets = [7, 8]
    with pytest.raises(TypeError, match=r"read dataset\.audio_transform"):
        dataset.transform = dataset.transform


def test_durations_are_stored_until_a_file_changes(tmp_path, monkeypatch):
    write_audio(tmp_path / "a.wav", 0.5)
    assert AudioFolder(tmp_path).durations.tolist() == [0.5]
    with monkeypatch.context() as patch:
        patch.setattr(durations, "audio_duration", None)
        assert AudioFolder(tmp_path).durations.tolist() == [0.5]
    write_audio(tmp_path / "a.wav", 0.25)
    assert AudioFolder(tmp_path).durations.tolist() == [0.25]


def test_remote_files_are_cached_and_a_long_ones_duration_costs_only_its_head(root):
    with web_server(root) as server:
        dataset = AudioFolder(server.url)
        assert dataset.durations.tolist() == SECONDS
        assert ("GET", f"/{NAMES[5]}", None) not in server.requests
        server.requests.clear()
        with DataLoader(dataset, 2, collate_fn=pad_collate, num_workers=1, cache="encoded") as loader:
            for _ in range(2):
                assert_same(unpadded(loader), AudioFolder(root))
            assert loader.stats()["cache_hits"] == 6
        assert sum(method == "GET" and not span for method, _, span in server.requests) == 6


def test_durations_need_no_range_requests(tmp_path):
    write_audio(tmp_path / "a.wav", 3)
    with web_server(tmp_path) as server:
        server.interfere = lambda request: "ignore the range"
        assert AudioFolder(server.url).durations.tolist() == [3]


def test_a_password_stays_out_of_errors(tmp_path):
    (tmp_path / "a.wav").write_bytes(b"junk")
    with web_server(tmp_path) as server, pytest.raises(OSError, match=r"a\.wav") as caught:
        AudioFolder(server.url.replace("://", "://me:hush@"))[0]
    assert "hush" not in str(caught.value)


def test_a_missing_library_names_the_extra(root, monkeypatch):
    decoding.audio_libraries.cache_clear()
    monkeypatch.setitem(sys.modules, "soxr", None)
    with pytest.raises(ImportError, match="`audio` extra"):
        AudioFolder(root)


def test_a_flat_folder_of_another_format_is_not_said_to_need_classes(tmp_path):
    (tmp_path / "0.m4a").touch()
    with web_server(tmp_path) as server:
        for place in (tmp_path, server.url):
            with pytest.raises(FileNotFoundError, match=r"no file ending in \.wav.*a folder of audio files"):
                AudioFolder(place)


def test_transcripts_in_an_unusual_column_are_pointed_to_their_keyword(root, tmp_path):
    with pytest.raises(ValueError, match="text_column="):
        listed(root, tmp_path, "a.csv", "file,words\ncat/0.wav,yes\n")
