"""Exports in the tools that they are for. Those of llama.cpp need `llama-server` and `ollama` on the PATH."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager, suppress
from dataclasses import replace

import openvino as ov
import pytest
from safetensors import safe_open

from pipeline.engines.llama_cpp.ollama import find_joints
from pipeline.engines.opening import open_engine
from pipeline.engines.openvino.core import core
from pipeline.engines.registry import engine
from pipeline.errors import UnsupportedError
from pipeline.evaluation.quality import measure_quality
from pipeline.files import read_json, write_json
from pipeline.manifest import read_manifest
from pipeline.runtime.runner import Prompt, Sampling
from pipeline.serving.client import Query, Server
from pipeline.text.chats import Chat
from pipeline.text.tokenizer import Tokenizer
from tests.support import tiny
from tests.support.genai import genai_answers
from tests.support.zoo import recipe_for

QUESTION = tiny.sentences(1, seed=4)[0]
TURNS = [{"role": role, "content": "the stone"} for role in ("system", "user", "assistant", "user")]
MAKERS = {"do_sample": True, "temperature": 0.5, "top_k": 20, "top_p": 0.75}


def exported(built, tmp_path):
    folder = shutil.copytree(built, tmp_path / "export")
    manifest = read_manifest(folder)
    declared = engine(manifest.engine)
    return folder, declared.commands(manifest), declared.caveats(manifest) + declared.export(folder, manifest)


def our_answer(folder, messages, adapter=-1):
    tokenizer = Tokenizer.read(folder)
    ids = tokenizer.encode_chat(messages)
    with open_engine(folder) as runner:
        return ids, runner.generate([Prompt(ids, adapter)], Sampling(max_new_tokens=12))[0].beams[0]


@pytest.fixture(scope="module")
def licensed(zoo, tmp_path_factory):
    model = shutil.copytree(zoo.model(), tmp_path_factory.mktemp("licensed") / "model")
    (model / "LICENSE.txt").write_text("Terms.")
    (model / "USE_POLICY.md").write_text("More terms.")
    write_json(model / "generation_config.json", read_json(model / "generation_config.json") | MAKERS)
    return model


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma3_text"])
def test_genai_gives_our_text_on_both_backends(zoo, tmp_path, family):
    model = zoo.model(family, **({} if family == "llama" else {"sliding_window": 8}))
    folder, _, caveats = exported(zoo.build("openvino", model)[0], tmp_path)
    ids, answer = our_answer(folder, [{"role": "user", "content": QUESTION}])
    text = Tokenizer.read(folder).decode(answer)
    assert caveats == []
    for backend in ("SDPA", "PA"):
        properties = {"ATTENTION_BACKEND": backend, "INFERENCE_PRECISION_HINT": "f32"}
        their_ids, their_text = genai_answers(folder, [ids, QUESTION], 12, **properties)
        assert their_ids == [answer], backend
        # Decoders differ in how much of a run of bytes they give up on, when it is no text.
        assert their_text.startswith(text.partition("\ufffd")[0]), backend


def test_the_ir_holds_its_precision_and_the_example_runs(zoo, tmp_path, licensed):
    folder, (command,), _ = exported(zoo.build("openvino", licensed, dtype="auto")[0], tmp_path)
    compiled = core().compile_model(core().read_model(folder / "openvino_model.xml"), "CPU")
    assert compiled.get_property("KV_CACHE_PRECISION") == ov.Type.f16
    assert compiled.get_property("DYNAMIC_QUANTIZATION_GROUP_SIZE") == 0
    assert read_json(folder / "generation_config.json").items() >= MAKERS.items()
    assert [(folder / name).read_text() for name in ("LICENSE.txt", "USE_POLICY.md")] == ["Terms.", "More terms."]
    assert subprocess.run([sys.executable, *command[1:]], cwd=folder, capture_output=True, check=True).stdout.strip()


def test_a_server_that_would_drop_an_adapter_is_named_with_the_remedy(zoo, tmp_path):
    built = zoo.build("openvino", zoo.model(), adapters=(zoo.adapter(zoo.model()),))[0]
    assert "lora.mode=merged" in engine("openvino").caveats(read_manifest(built))[0]


@pytest.fixture
def gguf_export(zoo, tmp_path, licensed):
    return exported(zoo.build("llama_cpp", licensed, adapters=(zoo.adapter(zoo.model()),))[0], tmp_path)


def test_the_gguf_and_the_modelfile_have_the_makers_defaults_and_the_adapter(gguf_export):
    folder, (serve, _), _ = gguf_export
    fields = pytest.importorskip("gguf").GGUFReader(folder / "model.gguf").fields
    assert [fields[f"general.sampling.{key}"].contents() for key in ("temp", "top_k", "top_p")] == [0.5, 20, 0.75]
    lines = (folder / "Modelfile").read_text().splitlines()
    assert {"ADAPTER ./lora/0/adapter.gguf", "PARAMETER temperature 0.5", "PARAMETER repeat_penalty 1.0"} <= set(lines)
    assert (folder / serve[serve.index("--lora") + 1]).is_file()


def test_only_a_template_of_fixed_texts_is_put_in_ollamas_terms(zoo):
    tokenizer = Tokenizer.read(zoo.build("openvino", zoo.model())[0])
    joints = find_joints(tokenizer.with_template("chatml"))
    assert joints["user", "assistant"] == joints["user", "end"] == "<|im_end|>\n<|im_start|>assistant\n"
    assert find_joints(tokenizer.with_template("chatglm2")) is None  # it numbers its rounds
    assert find_joints(replace(tokenizer, chat_template="{{ strftime_now('%Y') }}" + tokenizer.chat_template)) is None


@contextmanager
def started(command, folder, port, ready, **variables):
    with subprocess.Popen(command, cwd=folder, env=os.environ | variables) as process:
        try:
            while process.poll() is None:
                with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}{ready}"):
                    break
                time.sleep(0.1)
            yield Server(f"http://127.0.0.1:{port}/v1", None, {}, 1)
        finally:
            process.terminate()


def check_answers(server, model, folder):
    for messages in ([{"role": "user", "content": QUESTION}], TURNS):
        ids, answer = our_answer(folder, messages, adapter=0)
        text = Tokenizer.read(folder).decode(answer)
        whole = text.partition("\ufffd")[0].strip()  # servers treat bytes that are no text in their own ways
        size = next(size for size in range(12, 0, -1) if "\ufffd" not in Tokenizer.read(folder).decode(answer[:size]))
        reply = server.ask(Query(model, Chat(messages), size))
        assert (reply.prompt_tokens, reply.text.strip()) == (len(ids), whole)


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


@pytest.mark.skipif(not shutil.which("llama-server"), reason="needs llama-server")
def test_llama_server_gives_our_text_with_the_adapter(gguf_export, port):
    folder, (serve, _), _ = gguf_export
    with started([*serve, "--port", str(port)], folder, port, "/health") as server:
        check_answers(server, server.models()[0], folder)


@pytest.mark.skipif(not shutil.which("ollama"), reason="needs ollama")
def test_ollama_gives_our_text_with_our_template_and_the_adapter(gguf_export, port, tmp_path):
    folder, (_, create), _ = gguf_export
    variables = {"OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1", "HOME": str(tmp_path)}
    with started(["ollama", "serve"], folder, port, "/", **variables) as server:
        subprocess.run(create, cwd=folder, env=os.environ | variables, check=True)
        check_answers(server, create[2], folder)


def tensor_names(folder):
    names = set()
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            names |= set(file.keys())
    return names


@pytest.mark.parametrize("family", engine("none").capabilities.families)
def test_a_checkpoint_with_no_engine_has_the_makers_names(zoo, family):
    folder, _ = zoo.build("none", zoo.model(family), dtype="auto")
    assert tensor_names(folder) == tensor_names(zoo.model(family))
    assert (
        read_json(folder / "config.json")["architectures"]
        == read_json(zoo.model(family) / "config.json")["architectures"]
    )


@pytest.mark.parametrize(
    ("recipe", "algorithm", "scales"),
    [
        (recipe_for("fp8", kv_cache="fp8"), "FP8", {"weight_scale", "input_scale", "k_scale", "v_scale"}),
        (recipe_for("nvfp4"), "NVFP4", {"weight_scale", "weight_scale_2", "input_scale"}),
    ],
)
def test_a_quantized_checkpoint_has_what_vllm_looks_for_and_no_more(zoo, recipe, algorithm, scales):
    folder, _ = zoo.build("none", zoo.model(), recipe, dtype="auto")
    config = read_json(folder / "config.json")
    assert config["dtype"] in ("float16", "bfloat16") and config["quantization_config"]["quant_method"] == "modelopt"
    for stated in (config["quantization_config"], read_json(folder / "hf_quant_config.json")["quantization"]):
        assert stated["quant_algo"] == algorithm and "lm_head" in json.dumps(stated)
    assert {name.rpartition(".")[2] for name in tensor_names(folder) - tensor_names(zoo.model())} == scales
    with pytest.raises(UnsupportedError, match="only the cache"):
        zoo.build("none", zoo.model(), recipe_for(kv_cache="fp8"), dtype="auto")


def test_a_checkpoint_with_no_engine_passes_the_checks_of_generation(zoo):
    folder, _ = zoo.build("none", zoo.model(), dtype="auto")
    findings = measure_quality(lambda: open_engine(folder), Tokenizer.read(folder), [], None).quality().findings
    probes = [finding for finding in findings if finding.name.startswith("generation.")]
    assert len(probes) > 8 and [finding.name for finding in probes if finding.value > 1e-3] == []
