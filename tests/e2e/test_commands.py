"""`generate`, `chat` and `doctor`, as a user types them."""

import io
import json
import re
import signal
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from pipeline.cli.main import main
from pipeline.cli.running import Printer
from pipeline.cli.terminal import stopped_by_ctrl_c
from pipeline.console import log
from pipeline.engines.opening import open_engine
from pipeline.runtime.conversation import Conversation, Window
from pipeline.runtime.decoding import decode
from pipeline.runtime.runner import Prompt, Sampling, Stop
from pipeline.text.tokenizer import Tokenizer
from tests.support import tiny
from tests.support.project import ROOT


@pytest.fixture(scope="module")
def engine(zoo):
    return zoo.build("openvino", zoo.model())[0]


@pytest.fixture
def run(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for name in ("handlers", "propagate", "level"):
        monkeypatch.setattr(log, name, getattr(log, name))

    def call(*arguments, status=0, typed=""):
        monkeypatch.setattr("sys.stdin", io.StringIO(typed))
        capsys.readouterr()
        assert main([str(argument) for argument in arguments]) == status
        return capsys.readouterr()

    return call


def test_engine_and_original_print_what_transformers_generates(run, zoo, engine):
    tokenizer, model = (
        kind.from_pretrained(zoo.model()) for kind in (transformers.AutoTokenizer, transformers.AutoModelForCausalLM)
    )
    ids = tokenizer.apply_chat_template(
        [{"role": "user", "content": "a river"}], add_generation_prompt=True, return_dict=False
    )
    beams = model.generate(
        torch.tensor([ids]), max_new_tokens=6, num_beams=2, num_return_sequences=2, length_penalty=0.5
    )
    texts = tokenizer.batch_decode(beams[:, len(ids) :], skip_special_tokens=True)
    expected = 'Input [Text 0]: "a river"\n' + "".join(
        f'Output [Text 0 Beam {i}]: "{t}"\n' for i, t in enumerate(texts)
    )
    flags = ["--input-text", "a river", "--max_output_len", 6, "--num-beams", 2, "--length_penalty", 0.5]
    printed = run("generate", "--engine_dir", engine, *flags, "--use_py_session", "--debug-mode")
    assert printed.out == expected and "--use_py_session changes nothing" in printed.err
    assert run("generate", "--model_dir", zoo.model(), "--data_type", "fp32", *flags).out == expected


def test_arrays_have_the_prompt_for_an_engine_and_not_for_the_original(run, zoo, engine, tmp_path):
    (tmp_path / "rows.CSV").write_text("tokens\r\n5;6;7\r\n8\r\n")
    flags = ["--input_tokens", "rows.CSV", "--max_output_len", 4]
    run(
        "generate",
        "--engine_dir",
        engine,
        *flags,
        "--output_npy",
        "e",
        "--output_csv",
        "e.csv",
        "--output_logits_npy",
        "l.npy",
    )
    run("generate", "--model_dir", zoo.model(), *flags, "--output_npy", "o.npy", "--output_logits_npy", "m.npy")
    rows, new, logits = np.load("e"), np.load("o.npy"), np.load("l.npy")
    assert rows.dtype == np.int32 and rows.tolist() == [[5, 6, 7, *new[0]], [8, *new[1], tiny.END, tiny.END]]
    assert np.loadtxt("e.csv", delimiter=",").tolist() == rows.tolist()
    assert logits.dtype == np.float32 and logits.shape == (2, 1, 4, tiny.VOCAB)
    np.testing.assert_allclose(logits, np.load("m.npy"), atol=1e-3)
    printed = run(
        "generate", "--engine_dir", engine, *flags, "--num_beams", 3, "--max_input_length", 2, "--output_npy", "e"
    )
    assert np.load("e").shape[0] == 6 and np.load("e")[0, :2].tolist() == [6, 7]
    assert "warning" in printed.err and "keeps the last 2" in printed.err


def test_streaming_prints_the_same_text_and_word_lists_change_it(run, engine):
    flags = ["generate", "--engine_dir", engine, "--input_text", "cold", "why north", "--max_output_len", 20]
    sampled = [*flags, "--top_k", 50, "--random_seed", 4]
    assert run(*sampled, "--streaming", "--streaming_interval", 2).out == run(*sampled).out != run(*flags).out
    run(*flags, "--output_npy", "a.npy", "--no_prompt_template")
    tokenizer = Tokenizer.read(engine)
    start = len(tokenizer.encode("cold"))
    answer = np.load("a.npy")[0, start:].tolist()
    token = next(token for token in answer if tokenizer.encode(tokenizer.decode([token])) == [token])
    for option in ("stop_words", "bad_words"):
        run(*flags, "--output_npy", f"{option}.npy", "--no_prompt_template", f"--{option}={tokenizer.decode([token])}")
    assert token not in np.load("bad_words.npy")[0, start:]
    assert set(np.load("stop_words.npy")[0, start + answer.index(token) + 1 :]) <= {tiny.END}


@pytest.mark.parametrize("family", ["llama", "chatglm"])
def test_streaming_never_splits_a_character(zoo, capsys, family):
    tokenizer, text = Tokenizer.read(zoo.build("openvino", zoo.model(family))[0]), "é漢字🙂 a🙂"
    ids, printer, pieces = tokenizer.encode(text, special_tokens=False), Printer(tokenizer, 1), []
    capsys.readouterr()
    for count in range(1, len(ids) + 1):
        printer.update(ids[:count])
        pieces.append(capsys.readouterr().out)
    assert "".join(pieces) == text and "" in pieces


def test_adapters_templates_and_another_vocabulary_are_applied(run, zoo, engine):
    adapter, other = zoo.adapter(zoo.model()), zoo.adapter(zoo.model(), seed=1)
    adapted = zoo.build("openvino", zoo.model(), adapters=(adapter,))[0]
    flags = ["--input_text", "a", "a", "--max_output_len", 6, "--lora_dir", other, "--lora_task_uids", 0, -1]
    printed = run("generate", "--engine_dir", adapted, *flags).out
    assert printed == run("generate", "--model_dir", zoo.model(), *flags).out
    assert len(set(re.findall(r'Beam 0\]: "(.*?)"\n(?:Input|$)', printed, re.S))) == 2

    import sentencepiece

    vocabulary = zoo.model("phi3") / "tokenizer.model"
    flags = [
        "generate",
        "--engine_dir",
        engine,
        "--input_text",
        "a river",
        "--max_output_len",
        1,
        "--output_npy",
        "t.npy",
    ]
    pieces = sentencepiece.SentencePieceProcessor(model_file=str(vocabulary))
    run(*flags, "--vocab_file", vocabulary, "--prompt_template", "Q: {input_text} A:")
    assert np.load("t.npy")[0, :-1].tolist() == [1, *pieces.encode("Q: a river A:")]
    run(*flags, "--vocab_file", vocabulary, "--no_prompt_template", "--no_add_special_tokens")
    assert np.load("t.npy")[0, :-1].tolist() == pieces.encode("a river")
    vicuna = Tokenizer.read(engine).with_template("vicuna")
    talk = [
        {"role": role, "content": text}
        for role, text in (("system", "S"), ("user", "a"), ("assistant", "b"), ("user", "c"))
    ]
    assert vicuna.render(talk) == "S USER: a ASSISTANT: b</s>USER: c ASSISTANT:"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--input_text", ""], "Text 0: the prompt is empty"),
        (["--input_text", "river " * 200], "engine.max_input_len"),
        (["--input_file", "big.csv"], "big.csv, line 2 has the token id 99999"),
        (["--num_beams", 2, "--output_logits_npy", "l.npy"], "logits output"),
        (["--num_beams", 2, "--streaming"], "streaming"),
        (["--lora_task_uids", 0], "0 are loaded"),
        (["--lora_dir", "."], "without run-time LoRA"),
        (["--prompt_table_path", "table.npy"], "takes no prompt table"),
        (["--prompt_table_path", "table.npy", "--prompt_tasks", "2"], "from 0 to 1"),
        (["--engine_dir", "."], "not an engine folder"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(run, engine, tmp_path, flags, message):
    (tmp_path / "big.csv").write_text("5,6\n99999\n")
    np.save("table.npy", np.zeros((2, 3, 64), np.float32))
    assert message in run("generate", "--engine_dir", engine, "--max_output_len", 4, *flags, status=1).err


def test_chat_replays_a_file_in_a_bounded_cache_and_reset_starts_afresh(run, engine, tmp_path):
    turns = ["why north", " ".join(tiny.sentences(6)), "cold", "never asked"]
    (tmp_path / "talk.jsonl").write_text("\n".join(json.dumps({"turns": turns[i : i + 2]}) for i in (0, 2)))
    flags = ["chat", "--engine_dir", engine, "--max_kv_cache_length", 32, "--max_output_len", 8]
    printed = run(*flags, "--input_file", "talk.jsonl", "--only_n_first", 3).out
    counts = [tuple(map(int, found)) for found in re.findall(r"(\d+) tokens in, \d+ out, cache (\d+)/32", printed)]
    assert len(counts) == 3 and counts[1][0] > 50 and all(cache <= 32 for _, cache in counts)
    assert re.search(r"3 turns, \d+ new tokens in .* tokens/s", printed)
    answers = re.findall(r"ASSISTANT: (.*?)\n\[turn", run(*flags, typed="cold\ncold\n/reset\ncold\n").out, re.S)
    assert answers[0] == answers[2] != answers[1]


def test_a_turn_continues_the_cache_and_equals_the_whole_history(zoo, engine, monkeypatch):
    tokenizer, sampling, fed = Tokenizer.read(engine), Sampling(max_new_tokens=5), []
    with open_engine(engine) as runner:
        extend = runner.stepper.extend
        monkeypatch.setattr(runner.stepper, "extend", lambda rows: (fed.extend(rows[0]), extend(rows))[1])
        conversation = Conversation(runner, tokenizer, sampling, cache=96, sinks=4)
        first, second = conversation.say("a river"), conversation.say("the stone")
    history = first.prompt + first.answer + second.prompt
    assert tokenizer.decode(second.prompt, special_tokens=True) == "</s>\n<s>user\nthe stone</s>\n<s>assistant\n"
    assert fed == history + second.answer[:-1]
    assert zoo.original(zoo.model()).generate([Prompt(history)], sampling)[0].beams == [second.answer]


@pytest.mark.parametrize(
    ("family", "depth", "mode"), [("llama", {"num_hidden_layers": 1}, "evict"), ("gpt2", {}, "reprefill")]
)
def test_each_mode_equals_fresh_passes_over_the_kept_tokens(zoo, family, depth, mode):
    model = zoo.model(family, **depth)
    folder = zoo.build("openvino", model)[0]
    with open_engine(folder) as runner:
        sampling = Sampling(max_new_tokens=30)
        ours, oracle = (
            Conversation(one, Tokenizer.read(folder), sampling, cache=24, sinks=4)
            for one in (runner, zoo.original(model))
        )
        assert (ours.mode, oracle.mode) == (mode, "reprefill")
        for text in tiny.sentences(3):
            assert ours.say(text).answer == oracle.say(text).answer
        assert ours.window.evicted > 48


@given(st.integers(0, 4), st.integers(2, 30), st.lists(st.integers(1, 60), min_size=1, max_size=6))
def test_a_window_keeps_the_sinks_and_the_latest_tokens(sinks, room, turns):
    window, total = Window(sinks + room, sinks), 0
    for count in turns:
        for _, piece in window.admit(list(range(total, total + count))):
            assert len(window.tokens) + len(piece) <= window.capacity
        total += count
        assert window.tokens == [*range(min(sinks, total)), *range(sinks + window.evicted, total)]
        assert len(window.tokens) >= min(total, window.capacity - room // 8)


def test_sampling_draws_from_the_distribution_that_transformers_would():
    logits = np.random.default_rng(0).normal(size=(1, 12)).astype(np.float32)
    scores = torch.tensor(logits)
    for warp in (
        transformers.TemperatureLogitsWarper(0.7),
        transformers.TopKLogitsWarper(6),
        transformers.TopPLogitsWarper(0.8),
    ):
        scores = warp(None, scores)
    sampling, rows = Sampling(max_new_tokens=1, temperature=0.7, top_k=6, top_p=0.8), 3000
    drawn = decode(None, logits.repeat(rows, 0), {row: [0] for row in range(rows)}, sampling, [])
    shares = np.bincount([one.beams[0][0] for one in drawn.values()], minlength=12) / rows
    np.testing.assert_allclose(shares, scores.softmax(-1)[0], atol=0.03)
    assert ((shares > 0) == scores[0].isfinite().numpy()).all()


def test_doctor_names_each_engine_and_fails_only_if_the_target_cannot_be_built(run, monkeypatch):
    monkeypatch.chdir(ROOT)
    assert re.search(r"engine=openvino +ready", run("doctor").out)
    monkeypatch.setattr("pipeline.machine.version", lambda name: None if name == "openvino" else "1")
    printed = run("doctor", status=1).out
    assert "pip install openvino" in printed and all(
        f"engine={name}" in printed for name in ("tensorrt_llm", "aoti", "llama_cpp")
    )


@pytest.mark.parametrize(
    ("flags", "suggested"),
    [("avx2", []), ("avx2 avx_vnni", ["activation_group_size=32"]), ("amx_bf16 avx2", ["compute=bf16"])],
)
def test_doctor_suggests_the_options_that_this_processor_has_kernels_for(run, monkeypatch, flags, suggested):
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr("pipeline.machine.cpu", lambda: f"A processor (x86_64 {flags})")
    assert re.findall(r"Try engine\.(\S+):", run("doctor").out) == suggested


@pytest.mark.parametrize("by_requests", [False, True])
def test_a_stopped_answer_stays_in_the_conversation_as_far_as_it_got(zoo, engine, by_requests):
    def stop_after_three(tokens):
        if len(tokens) == 3:
            raise Stop

    tokenizer = Tokenizer.read(engine)
    system = [{"role": "system", "content": "the stone"}, {"role": "user", "content": "a river"}]
    sampling = Sampling(max_new_tokens=6, ignore_end=True)
    with zoo.original(zoo.model()) if by_requests else open_engine(engine) as runner:
        conversation = Conversation(runner, tokenizer, sampling, cache=90, sinks=4, system="the stone")
        first = conversation.say("a river", stop_after_three)
        second = conversation.say("why")
    assert first.prompt == tokenizer.encode_chat(system) and len(first.answer) == 3
    history = Prompt(first.prompt + first.answer + second.prompt)
    assert second.answer == zoo.original(zoo.model()).generate([history], sampling)[0].beams[0]


def test_chats_commands_are_no_turns(run, engine):
    typed = "/help\n/rest\n/system be brief\n/etc/hosts is a file\n"
    output = "".join(run("chat", "--engine_dir", engine, "--max_output_len", 2, typed=typed))
    assert output.count("/system TEXT") == 2 and "There is no command /rest" in output and "\n1 turn," in output


def test_ctrl_c_at_a_terminal_stops_the_answer_and_a_second_one_the_command(monkeypatch):
    monkeypatch.setattr("sys.stdin", SimpleNamespace(isatty=lambda: True))
    shown = []
    with stopped_by_ctrl_c(shown.append) as update:
        update([1])
        signal.raise_signal(signal.SIGINT)
        with pytest.raises(Stop):
            update([1, 2])
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
    assert shown == [[1], [1, 2]]
