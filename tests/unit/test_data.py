"""Data sets in the shapes that they come in, through the one reader."""

import csv
import gzip
import io
import json
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.errors import EnginesmithError, InputError
from pipeline.tasks.records import read_records
from pipeline.text.chats import CHAT_KEYS, CONTEXT_KEYS, Chat
from pipeline.text.corpus import file_documents
from pipeline.text.prompts import read_prompts, read_turns
from pipeline.text.reading import read_text

ASKED = {"role": "user", "content": "Why?"}
SAID = {"role": "assistant", "content": "So."}
SHAPES = {
    "messages": {"messages": [ASKED, SAID]},
    "messages as text": {"messages": json.dumps([ASKED, SAID])},
    "a bare list": [ASKED, SAID],
    "conversation": {"id": 1, "conversation": [ASKED, SAID]},
    "ShareGPT": {"conversations": [{"from": "human", "value": "Why?"}, {"from": "gpt", "value": "So."}]},
    "typed roles": {"messages": [ASKED | {"role": " User"}, SAID | {"role": "ASSISTANT"}]},
    "typed ShareGPT": {"conversations": [{"from": "Human", "value": "Why?"}, {"from": "GPT ", "value": "So."}]},
    "Alpaca": {"instruction": "Why?", "input": "", "output": "So."},
    "completion": {"prompt": "Why?", "completion": "So."},
    "completion in turns": {"prompt": [ASKED], "completion": [SAID]},
}


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def save(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(gzip.compress(text.encode()) if path.suffix == ".gz" else text.encode())
    return path


@pytest.mark.parametrize("record", SHAPES.values(), ids=SHAPES)
@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "a.json", "a.json.gz"])
def test_each_shape_is_a_conversation_as_a_document_and_its_question_as_a_prompt(tmp_path, record, name):
    rows = [record, {}, {"text": None}, record]
    path = save(tmp_path / name, lines(*rows) if ".jsonl" in name else json.dumps(rows, indent=2))
    assert list(file_documents(path, "text")) == [Chat([ASKED, SAID])] * 2
    assert [entry.chat or Chat.asking(entry.text) for entry in read_prompts(path)] == [Chat([ASKED])] * 2


def test_the_column_may_name_the_turns_and_json_lines_may_have_another_suffix(tmp_path):
    path = save(tmp_path / "page.jsonl.txt", lines(SHAPES["ShareGPT"]))
    assert list(file_documents(path, "conversations")) == [Chat([ASKED, SAID])]
    assert read_turns(path) == ["Why?"]


def test_a_task_takes_the_same_shapes_and_tables(tmp_path):
    as_json = save(tmp_path / "a.jsonl.gz", lines({"instruction": "Why?", "contains": "So"}, {}))
    as_table = save(tmp_path / "a.csv", 'Prompt;Contains\r\n"Why?";So\r\n;\r\n')
    assert len(read_records(as_json)) == len(read_records(as_table)) == 1


def test_a_folder_and_a_pattern_are_read_in_the_order_of_their_names_and_a_new_file_is_seen(here):
    for name in ("b.txt", "a.txt.gz", "README.txt", ".hidden.txt"):
        save(here.root / "data" / name, name)
    assert [entry.text for entry in read_prompts("data")] == ["a.txt.gz", "b.txt"]
    assert [entry.text for entry in read_prompts("data/[ab].*")] == ["a.txt.gz", "b.txt"]
    here.configure({"evaluate.source": "data", "golden.prompts": "data/*.gz"})
    here.run_configure()
    save(here.root / "data/c.txt.gz", "more")
    assert here.run_configure() == {"tokenize", "reference", "golden"}
    here.configure({"evaluate.source": "data/*.csv"})
    assert "No file matches data/*.csv" in here.refusal()


CELLS = st.text(st.sampled_from(list('ab é,;\t"\n=')), min_size=1).map(lambda text: f"{text}x")


@given(
    st.lists(CELLS, min_size=1),
    st.sampled_from(",;\t"),
    st.booleans(),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_a_table_is_read_as_the_csv_module_wrote_it(tmp_path_factory, cells, delimiter, numbered, quoting):
    table = io.StringIO()
    rows = [[number, cell] if numbered else [cell] for number, cell in enumerate(["Text", *cells])]
    csv.writer(table, delimiter=delimiter, quoting=quoting).writerows(rows)
    path = save(tmp_path_factory.getbasetemp() / ("a.tsv" if delimiter == "\t" else "a.csv"), table.getvalue())
    assert list(file_documents(path, "text")) == cells


def test_a_tsv_cell_may_simply_start_with_a_quote(tmp_path):
    path = save(tmp_path / "a.tsv", 'id\ttext\n1\t"Stop, he said\n2\tb\n3\tc"\n')
    assert list(file_documents(path, "text")) == ['"Stop, he said', "b", 'c"']


def test_the_limit_counts_unpacked_bytes_and_damage_is_named(tmp_path):
    path = save(tmp_path / "a.txt.gz", "\n" * (2 << 20))
    with pytest.raises(InputError, match="unpacks to more than 1 MB"):
        read_text(path, 1)
    path.write_bytes(path.read_bytes()[:40] + bytes(range(200)))
    with pytest.raises(InputError, match="damaged"):
        read_text(path, 4)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('"a"\n"\\ud83d"', "line 2: .* surrogate"),
        ("9" * 5000, "huge number"),
        ("[" * 100_000, "nested too deeply"),
        (lines({"messages": [{"role": "user", "content": [{"type": "image"}]}]}), "such as an image"),
        (lines({"messages": [SAID]}), "only the assistant speaks"),
    ],
    ids=["surrogate", "number", "nesting", "image", "no question"],
)
def test_a_record_that_cannot_be_read_is_named(tmp_path, text, words):
    with pytest.raises(InputError, match=words):
        read_prompts(save(tmp_path / "a.jsonl", text))


KEYS = st.sampled_from(
    [*CHAT_KEYS, *CONTEXT_KEYS, "text", "turns", "input_ids", "output", "contains", "choices", "gold"]
)
TURN_KEYS = st.sampled_from(["role", "content", "from", "value", "tool_calls", "text"])
LEAVES = st.sampled_from([None, True, 0, 7, 1.5, "", "a", "user", "function_call", "[]", "{}", [ASKED]])
VALUES = st.recursive(LEAVES, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TURN_KEYS, inner, max_size=3))
PIECES = st.sampled_from([*b'{}[]",;:\t\r\n\\ 1-\0\xff']).map(lambda byte: bytes([byte])) | st.sampled_from(
    [b"text", b"prompt", b"sep="]
)
FILES = st.tuples(
    st.just(".jsonl"),
    st.lists(st.dictionaries(KEYS, VALUES, max_size=3) | VALUES, max_size=2).map(lambda rows: lines(*rows).encode()),
) | st.tuples(st.sampled_from([".txt", ".json", ".csv", ".tsv", ".npy", ".txt.gz"]), st.lists(PIECES).map(b"".join))


@given(st.lists(FILES, min_size=10, max_size=10))
def test_any_file_is_read_as_text_and_ids_or_refused_with_a_message(tmp_path_factory, files):
    for suffix, content in files:
        path = Path(tmp_path_factory.getbasetemp(), f"fuzzed{suffix}")
        path.write_bytes(content)
        with suppress(EnginesmithError):
            assert all(isinstance(one, str | Chat) for one in file_documents(path, "text"))
        with suppress(EnginesmithError):
            assert all(entry.text or entry.chat or entry.ids for entry in read_prompts(path))
        with suppress(EnginesmithError):
            assert all(isinstance(turn, str) for turn in read_turns(path))
        with suppress(EnginesmithError):
            assert read_records(path)


@pytest.mark.parametrize(
    "title", ["Prompts for the text model\n\n", "# exported: 2026-03-10;\n", "sep=;\nabout;what\n"]
)
def test_a_title_above_a_tables_headings_is_passed_over(tmp_path, title):
    path = save(tmp_path / "a.csv", f"{title}kind;Text\nprompt;Why, then?\ntext;How?\n")
    assert list(file_documents(path, "text")) == ["Why, then?", "How?"]
    prompts = read_prompts(path)
    assert [prompt.text for prompt in prompts] == ["Why, then?", "How?"]
    assert prompts[0].where.endswith(f"line {title.count(chr(10)) + 2}")


def test_a_cell_that_reads_like_a_heading_is_data_below_the_named_column(tmp_path):
    path = save(tmp_path / "a.csv", "kind,body\nmail,Why?\ntext,How?\n")
    assert list(file_documents(path, "body")) == ["Why?", "How?"]
