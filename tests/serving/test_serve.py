"""`enginesmith serve`, through the `openai` client, against transformers and PEFT."""

import json
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import numpy as np
import openai
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import log_softmax

from pipeline.runtime.runner import BASE, Prompt, Sampling
from pipeline.serving.answering import _GrowingText
from pipeline.text.tokenizer import Tokenizer
from tests.support import tiny
from tests.support.serving import serving
from tests.support.targets import TARGETS

TEXTS = tiny.sentences(16, seed=11)


def asking(text):
    return [{"role": "user", "content": text}]


def connect(url, key="none"):
    return openai.OpenAI(base_url=url, api_key=key, max_retries=0)


@pytest.fixture(scope="module")
def folder(zoo):
    return zoo.build("openvino", zoo.model(), adapters=(zoo.adapter(zoo.model()),))[0]


@pytest.fixture(scope="module")
def served(folder):
    with serving(folder, models={"tuned": 0, "base": BASE}) as (url, service):
        yield url, service


@pytest.fixture
def client(served):
    return connect(served[0])


@pytest.fixture(scope="module")
def oracle(zoo):
    return zoo.original(zoo.model(), [zoo.adapter(zoo.model())])


@pytest.fixture(scope="module")
def tokenizer(folder):
    return Tokenizer.read(folder)


def test_each_model_name_gives_its_own_adapters_answer_whole_and_streamed(client, oracle, tokenizer):
    assert [model.id for model in client.models.list()] == ["tuned", "base"]
    ids = tokenizer.encode_chat(asking(TEXTS[0]))
    texts = []
    for model, uid in (("tuned", 0), ("base", BASE)):
        (answer,) = oracle.generate([Prompt(ids, uid)], Sampling(max_new_tokens=12))[0].beams
        request = {"model": model, "messages": asking(TEXTS[0]), "max_tokens": 12}
        whole = client.chat.completions.create(**request)
        *chunks, last = client.chat.completions.create(**request, stream=True, stream_options={"include_usage": True})
        texts.append(whole.choices[0].message.content)
        assert texts[-1] == "".join(chunk.choices[0].delta.content for chunk in chunks) == tokenizer.decode(answer)
        assert whole.usage == last.usage and (last.usage.prompt_tokens, last.usage.completion_tokens) == (
            len(ids),
            len(answer),
        )
        assert chunks[0].choices[0].delta.role == "assistant"
        assert chunks[-1].choices[0].finish_reason == whole.choices[0].finish_reason
        assert client.completions.create(model=model, prompt=ids, max_tokens=12).choices[0].text == texts[-1]
    assert texts[0] != texts[1]


def test_log_probabilities_are_the_originals(client, oracle, tokenizer):
    ids = tokenizer.encode_chat(asking(TEXTS[1]))
    whole = ids + oracle.generate([Prompt(ids, 0)], Sampling(max_new_tokens=5))[0].beams[0]
    rows = log_softmax(oracle.score(Prompt(whole[:-1], 0)), axis=1)
    expected = rows[np.arange(len(rows)), whole[1:]]
    echoed = (
        client.completions.create(model="tuned", prompt=ids, max_tokens=5, logprobs=2, echo=True).choices[0].logprobs
    )
    assert echoed.token_logprobs[0] is None and echoed.token_logprobs[1:] == pytest.approx(expected, abs=1e-3)
    request = {"model": "tuned", "messages": asking(TEXTS[1]), "max_tokens": 5, "logprobs": True, "top_logprobs": 3}
    listed = client.chat.completions.create(**request).choices[0].logprobs.content
    assert [token.logprob for token in listed] == pytest.approx(expected[len(ids) - 1 :], abs=1e-3)
    assert [top.logprob for top in listed[0].top_logprobs] == pytest.approx(-np.sort(-rows[len(ids) - 1])[:3], abs=1e-3)
    chunks = client.chat.completions.create(**request, stream=True)
    assert [token for chunk in chunks for token in chunk.choices[0].logprobs.content] == listed


def test_a_stop_string_an_end_token_and_the_engines_length_each_end_an_answer(client, served, tokenizer, monkeypatch):
    def complete(**more):
        return client.completions.create(model="base", prompt=TEXTS[2], **{"max_tokens": 20} | more)

    runner = served[1].queue.runner
    monkeypatch.setattr(runner, "end_ids", (runner.vocab_size - 1,))
    free = complete().choices[0].text
    stop = next(free[start : start + 3] for start in range(8, len(free)) if free[start : start + 3].isascii())
    stopped = complete(stop=["never said", stop])
    assert (stopped.choices[0].text, stopped.choices[0].finish_reason) == (free[: free.index(stop)], "stop")
    assert stopped.usage.completion_tokens < 20
    endless = complete(max_tokens=10**6)
    assert (endless.usage.total_tokens, endless.choices[0].finish_reason) == (runner.limits.max_seq_len, "length")
    first = runner.generate([Prompt(tokenizer.encode(TEXTS[2]))], Sampling(max_new_tokens=1))[0].beams[0]
    monkeypatch.setattr(runner, "end_ids", tuple(first))
    assert (complete().choices[0].text, complete().choices[0].finish_reason) == ("", "stop")


@given(text=st.text("ab é🙂\n", max_size=20), stops=st.lists(st.text("ab é", min_size=1, max_size=3), max_size=2))
def test_the_pieces_of_an_answer_are_its_text_up_to_a_stop(tokenizer, text, stops):
    ids = tokenizer.encode(text, special_tokens=False)
    growing = _GrowingText(tokenizer, (), stops)
    pieces = "".join(growing.add(token) for token in ids if not growing.stopped) + growing.rest()
    said = tokenizer.decode(growing.tokens).rstrip("\ufffd")
    assert pieces == said[: min((said.index(stop) for stop in stops if stop in said), default=None)]
    assert growing.stopped == any(stop in tokenizer.decode(ids) for stop in stops)


def test_sixteen_clients_at_once_each_get_the_answer_that_they_get_alone(client):
    def ask(number):
        sampling = {"temperature": 1.5, "seed": number} if number % 4 == 0 else {}
        request = {"model": ["tuned", "base"][number % 2], "messages": asking(TEXTS[number]), "max_tokens": 8}
        if number % 3:
            return client.chat.completions.create(**request, **sampling).choices[0].message.content
        chunks = client.chat.completions.create(**request, **sampling, stream=True)
        return "".join(chunk.choices[0].delta.content for chunk in chunks)

    alone = [ask(number) for number in range(16)]
    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(ask, range(16))) == alone and len(set(alone)) > 8


def test_the_makers_defaults_hold_unless_a_request_has_its_own(folder, client):
    def texts(asked, **more):
        return {choice.text for choice in asked.completions.create(model="base", prompt=TEXTS[3], n=4, **more).choices}

    with serving(folder, models={"base": BASE}, defaults={"temperature": 5.0}) as (url, _):
        assert len(texts(connect(url))) == 4 and texts(connect(url), temperature=0) == texts(client)
    assert len(texts(client)) == 1


@pytest.mark.parametrize(
    ("changes", "status", "message"),
    [
        ({"model": "gpt"}, 404, "one of: tuned, base"),
        ({"prompt": []}, 400, "The prompt is empty"),
        ({"prompt": [10**9]}, 400, "outside the vocabulary"),
        ({"prompt": [5] * 500, "stream": True}, 400, "has 500 tokens; the engine takes 96"),
        ({"prompt": "a" * (1 << 17)}, 413, "--max_request_kb"),
        ({"temperature": -1}, 400, "`temperature`"),
        ({"presence_penalty": 1}, 400, "`presence_penalty` is not supported"),
    ],
)
def test_a_bad_request_gets_its_cause(client, changes, status, message):
    with pytest.raises(openai.APIStatusError, match=message) as caught:
        client.completions.create(**{"model": "base", "prompt": "a"} | changes)
    assert caught.value.status_code == status


@pytest.mark.parametrize("stream", [False, True])
def test_the_queue_is_bounded_and_a_client_that_leaves_stops_its_work(folder, monkeypatch, stream):
    def wait_for(condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.01)

    with serving(folder, models={"base": BASE}, most_waiting=1) as (url, service):
        runner = service.queue.runner
        monkeypatch.setattr(runner, "end_ids", (runner.vocab_size - 1,))
        steps = []
        released = threading.Event()
        extend = runner.stepper.extend

        def held(tokens):
            steps.append(tokens)
            if len(steps) > 2:
                released.wait(60)
                time.sleep(0.05)
            return extend(tokens)

        monkeypatch.setattr(runner.stepper, "extend", held)
        body = json.dumps({"model": "base", "prompt": "a", "max_tokens": 100, "stream": stream})
        head = (
            f"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
        )
        leaving = [socket.create_connection(("127.0.0.1", urlsplit(url).port)) for _ in range(2)]
        for count, connection in enumerate(leaving, 1):
            connection.sendall(f"{head}\r\n\r\n{body}".encode())
            wait_for(lambda count=count: service.queue.present == count and len(steps) > 2)
        with pytest.raises(openai.RateLimitError, match="--max_queue"):
            connect(url).completions.create(model="base", prompt="a")
        for connection in leaving:
            connection.close()
        wait_for(lambda: service.queue.present == 1)
        released.set()
        wait_for(lambda: service.queue.present == 0)
        assert len(steps) < 50
        assert connect(url).completions.create(model="base", prompt="a", max_tokens=1).usage.completion_tokens == 1


def test_the_command_listens_on_loopback_and_demands_its_key(folder):
    command = [sys.executable, "-m", "pipeline", "serve", "--engine_dir", folder, "--port", "0", "--api_key", "secret"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = server.stdout.readline().split()[-1]
            assert urlsplit(url).hostname == "127.0.0.1"
            with pytest.raises(openai.AuthenticationError):
                connect(url, "wrong").models.list()
            assert len(connect(url, "secret").models.list().data) == 2
        finally:
            server.send_signal(signal.SIGINT)


def test_a_completion_keeps_the_blank_that_sentencepiece_drops_at_a_texts_start():
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({"▁once": 0, "▁upon": 1}, "▁once"))
    backend.decoder = tokenizers.decoders.Metaspace()
    for before, expected in (([0], " upon"), ([], "upon")):
        growing = _GrowingText(Tokenizer(backend, {}, None), (), (), before)
        assert growing.add(1) + growing.rest() == expected


@pytest.mark.parametrize("name", [*TARGETS, "none"])
def test_every_engine_serves_the_originals_answer(zoo, tokenizer, name):
    built, _ = TARGETS[name].build(zoo, zoo.model()) if name in TARGETS else zoo.build(name, zoo.model(), dtype="auto")
    prompt = Prompt(tokenizer.encode_chat(asking(TEXTS[0])))
    (answer,) = zoo.original(zoo.model()).generate([prompt], Sampling(max_new_tokens=6))[0].beams
    with serving(built, models={"base": BASE}) as (url, _):
        request = {"model": "base", "messages": asking(TEXTS[0]), "max_tokens": 6}
        chunks = connect(url).chat.completions.create(**request, stream=True)
        assert "".join(chunk.choices[0].delta.content for chunk in chunks) == tokenizer.decode(answer)
        listed = connect(url).chat.completions.create(**request, logprobs=True).choices[0].logprobs.content
        assert len(listed) == len(answer)
