"""Files as people save them, and weights that are not what they seem."""

import gzip
import json
import os
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from pipeline.errors import InputError
from pipeline.models.layered_original import LayeredOriginal
from pipeline.models.loading import load_model
from pipeline.runtime.runner import Prompt
from pipeline.settings import CorpusSettings
from pipeline.sources.repository import local_files
from pipeline.text.chats import Chat
from pipeline.text.corpus import file_documents
from pipeline.text.prompts import read_prompts, read_turns
from pipeline.text.reading import read_text
from pipeline.text.token_files import read_token_rows
from pipeline.text.tokenizer_import import import_tokenizer
from pipeline.text.tokenizing import pack_windows
from tests.support import tiny

SAVED = st.tuples(
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
    st.sampled_from(["\n", "\r\n", "\r", "\n\n", " \r\n"]),
    st.sampled_from(["", "\n", "\r\n\r\n", "\r\n\x1a"]),
    st.sampled_from([str.lower, str.upper]),
)
LINES = st.lists(
    st.sampled_from(["héllo ${x}", "你好, world", 'a "b"; c', "# no comment", "a\u2028b", "0123"]), min_size=1
)
ROWS = st.lists(st.lists(st.integers(3, 99999), min_size=1, max_size=6), min_size=1, max_size=4)


@pytest.fixture(params=["whole", "layered"])
def load(request):
    if request.param == "whole":
        return lambda folder: load_model(folder, "float32")
    return lambda folder: LayeredOriginal(folder, "float32").model


@pytest.fixture(scope="module")
def save(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mes données")

    def write(lines, suffix, form=("utf-8", "\n", "\n", str.lower)):
        encoding, newline, ending, case = form
        path = folder / case(f"my file{suffix}")
        path.write_bytes((newline.join(lines) + ending).encode(encoding))
        return path

    return write


@given(LINES, SAVED)
def test_prompts_and_turns_survive_any_way_of_saving(save, lines, form):
    records = [json.dumps({"turns": [line], "text": line}, ensure_ascii=False) for line in lines]
    assert [entry.text for entry in read_prompts(save(lines, ".txt", form))] == lines
    assert [entry.text for entry in read_prompts(save(records, ".jsonl", form))] == lines
    assert read_turns(save(records, ".jsonl", form)) == lines
    assert read_turns(save(["[", ",".join(records), "]"], ".json", form)) == lines
    assert list(file_documents(save(records, ".jsonl", form), "text")) == lines


@given(ROWS, SAVED, st.sampled_from([",", ";", "\t", ", ", " "]), st.sampled_from([[], ["tokens"], ["sep=;", "a;b"]]))
def test_token_rows_survive_any_way_of_saving(save, rows, form, delimiter, header):
    path = save(header + [delimiter.join(map(str, row)) for row in rows], ".csv", form)
    assert [ids for _, ids in read_token_rows(path)] == rows


@given(ROWS)
def test_fill_is_stripped_only_where_there_are_no_lengths(tmp_path_factory, rows):
    folder, rows = tmp_path_factory.mktemp("rows"), [[2, *row, 2] for row in rows]
    np.save(folder / "inputId-BS1-BM1.npy", [row + [2] * (9 - len(row)) for row in rows])
    assert [ids for _, ids in read_token_rows(folder / "inputId-BS1-BM1.npy", 2)] == [row[:-1] for row in rows]
    np.save(folder / "inputLength-BS1-BM1.npy", [len(row) for row in rows])
    assert [ids for _, ids in read_token_rows(folder / "inputId-BS1-BM1.npy", 2)] == rows


def test_a_corpus_is_the_same_with_dos_line_ends_or_gzipped(save, tmp_path):
    lines = ["One line", "  and its wrap.", "", "", "Two."]
    expected = ["One line\n  and its wrap.", "Two."]
    assert list(file_documents(save(lines, ".txt", ("utf-16", "\r\n", "\r\n\x1a", str.upper)), "text")) == expected
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress("\n".join(json.dumps({"t": t}) for t in expected).encode()))
    assert list(file_documents(tmp_path / "a.jsonl.gz", "t")) == expected


@pytest.mark.parametrize(
    ("suffix", "lines", "message"),
    [
        (".csv", ["1,2", "3,x"], "line 2: 'x' is not a token id"),
        (".csv", ["5,6", "1,,2"], "line 2: '' is not a token id"),
        (".csv", ["1.234;5"], "line 1: '1.234'"),
        (".csv", ["0,1,2", "7,8,9"], "line 1: 0, 1, 2"),
        (".csv", [",a,b", "0,8,9"], "line 1: the first column"),
        (".csv", ["x,5,6", "7,8,9"], "line 1: 'x' is not a token id"),
        (".jsonl", ['"a"', "", "{'prompt': 'b'}"], "line 3: this is not JSON"),
        (".jsonl", ['{"question": "a"}'], "line 1: there is no prompt"),
        (".txt", ["", " "], "holds no prompts"),
    ],
)
def test_an_ambiguous_file_is_named_with_line_and_cause(save, suffix, lines, message):
    with pytest.raises(InputError, match=message):
        read_prompts(save(lines, suffix))


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize(
    "text", ["Где находится Байкал?", "Привет\n", "Name a river.\r\n", "你好世界\n", "1,2,3\n4,5,6"]
)
def test_utf_16_and_32_open_without_their_mark(tmp_path, text, encoding):
    (tmp_path / "prompts.txt").write_bytes(text.encode(encoding))
    assert read_text(tmp_path / "prompts.txt", 1) == text.replace("\r", "")


def test_utf_16_that_is_valid_utf_8_too_is_refused(tmp_path):
    (tmp_path / "prompts.txt").write_bytes("Привет".encode("utf-16-le"))
    with pytest.raises(InputError, match="byte order mark"):
        read_prompts(tmp_path / "prompts.txt")


def test_another_encoding_an_oversize_file_and_a_pickled_array_are_refused(save, tmp_path):
    with pytest.raises(InputError, match="this is not UTF-8"):
        read_prompts(save(["fine", "café au lait"], ".txt", ("cp1252", "\n", "\n", str.lower)))
    os.truncate(path := save(["a"], ".txt"), 65 << 20)
    with pytest.raises(InputError, match="limit for such a file is 64 MB"):
        read_prompts(path)
    np.save(tmp_path / "ragged.npy", np.array([[1], [2, 3]], dtype=object))
    with pytest.raises(InputError, match="pickles"):
        read_prompts(tmp_path / "ragged.npy")


@pytest.fixture(scope="module")
def bos_tokenizer(zoo):
    return import_tokenizer(zoo.model("chatglm"), vocab_file=None).with_template("chatglm3")


@given(st.integers(1, 5), st.integers(3, 40))
def test_windows_are_full_start_once_and_lose_nothing(bos_tokenizer, size, length):
    settings, texts = CorpusSettings(source="text", column="text", size=size, length=length), tiny.sentences(40)
    windows, prefix = pack_windows(texts, bos_tokenizer, settings, "evaluate").ids.tolist(), bos_tokenizer.prefix
    stream = [token for text in texts for token in bos_tokenizer.encode(text + "\n\n", special_tokens=False)]
    assert len(prefix) == 2 and np.shape(windows) == (size, length) and all(row[:2] == prefix for row in windows)
    assert [token for row in windows for token in row[2:]] == stream[: size * (length - 2)]


def test_a_template_that_writes_the_start_tokens_gets_no_second_set_and_a_short_corpus_is_named(bos_tokenizer):
    talk = [{"role": "user", "content": "a river"}, {"role": "assistant", "content": "the stone"}] * 2
    own = bos_tokenizer.encode_chat(talk, answer=False)
    settings = CorpusSettings(source="talk.jsonl", column="text", size=1, length=len(own))
    assert own.count(own[0]) == 1
    assert pack_windows([Chat(talk)], bos_tokenizer, settings, "quantize.calib").ids.tolist() == [own]
    with pytest.raises(InputError, match=r"talk.jsonl has \d+ tokens, but quantize.calib.size=1"):
        pack_windows(["a"], bos_tokenizer, settings, "quantize.calib")


@pytest.fixture
def model(zoo, tmp_path):
    return shutil.copytree(zoo.model(), tmp_path / "model")


def shard(model, save_as, stem, suffix):
    tensors = load_file(model / "model.safetensors")
    (model / "model.safetensors").unlink()
    places = {name: f"{stem}-{index % 2}{suffix}" for index, name in enumerate(tensors)}
    for file in set(places.values()):
        save_as({name: tensors[name] for name in tensors if places[name] == file}, model / file)
    (model / f"{stem}{suffix}.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))


@pytest.mark.parametrize(
    ("save_as", "stem", "suffix"), [(save_file, "model", ".safetensors"), (torch.save, "pytorch_model", ".bin")]
)
def test_sharded_weights_load_and_a_missing_or_escaping_shard_is_named(zoo, model, load, save_as, stem, suffix):
    shard(model, save_as, stem, suffix)
    prompt = Prompt([5, 6, 7])
    np.testing.assert_array_equal(zoo.original(model).score(prompt), zoo.original(zoo.model()).score(prompt))
    (model / f"{stem}-1{suffix}").rename(model.parent / f"outside{suffix}")
    with pytest.raises(InputError, match=f"lacks the shard {stem}-1"):
        local_files(model)
    index = model / f"{stem}{suffix}.index.json"
    index.write_text(index.read_text().replace(f"{stem}-1", "../outside"))
    with pytest.raises(InputError, match="not a weight file in its own folder"):
        load(model)


def test_a_pointer_a_short_file_and_a_missing_tensor_are_named(model, load):
    path = model / "model.safetensors"
    tensors, data = {name: tensor.clone() for name, tensor in load_file(path).items()}, path.read_bytes()
    for content, message in (
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (data[:-9], "cut short"),
    ):
        path.write_bytes(content)
        with pytest.raises(InputError, match=message):
            local_files(model)
    del tensors["model.norm.weight"]
    save_file(tensors, path)
    with pytest.raises(InputError, match=r"model\.norm\.weight"):
        load(model)


def test_neither_a_pickle_nor_remote_code_nor_a_chat_template_can_run_code(model, load, tmp_path):
    marker = tmp_path / "ran"

    class Payload:
        def __reduce__(self):
            return marker.touch, ()

    (model / "remote.py").write_text(f"open({str(marker)!r}, 'w')")
    config = json.loads((model / "config.json").read_text())
    auto_map = {"AutoConfig": "remote.Config", "AutoModelForCausalLM": "remote.Model"}
    (model / "config.json").write_text(json.dumps(config | {"auto_map": auto_map}))
    assert type(load(model)).__name__ == "LlamaForCausalLM"
    escaping = import_tokenizer(model).with_template("{{ messages }}{{ cycler.__init__.__globals__ }}")
    with pytest.raises(InputError, match="unsafe"):
        escaping.render([])
    (model / "model.safetensors").unlink()
    torch.save({"weight": Payload()}, model / "pytorch_model.bin")
    with pytest.raises(InputError, match="could run code"):
        load(model)
    assert not marker.exists()


def test_a_csv_corpus_is_read_by_its_column(save):
    path = save(["id;text", '1;"a; b"', "2;héllo"], ".csv", ("utf-8-sig", "\r\n", "\r\n", str.upper))
    assert list(file_documents(path, "text")) == ["a; b", "héllo"]
    with pytest.raises(InputError, match="line 2: there is no text under 'body'; it has id, text"):
        list(file_documents(path, "body"))


def test_a_cut_bin_file_and_a_mistyped_adapter_are_named(zoo, model):
    shard(model, torch.save, "pytorch_model", ".bin")
    os.truncate(model / "pytorch_model-1.bin", 5000)
    with pytest.raises(InputError, match=r"pytorch_model-1\.bin is cut short"):
        local_files(model)
    with pytest.raises(InputError, match="does not exist"):
        zoo.original(zoo.model(), [model / "typo"])
