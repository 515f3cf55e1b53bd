"""Our GGUF files against those of llama.cpp's own converter, which is in the source distribution of llama-cpp-python.

LLAMA_CPP_SOURCE names its folder `vendor/llama.cpp`.
"""

import os
import subprocess
import sys

import numpy as np
import pytest

from tests.support import tiny
from tests.support.targets import TARGETS

gguf = pytest.importorskip("gguf", reason="needs EXTRAS=llama-cpp")
SOURCE = os.environ.get("LLAMA_CPP_SOURCE")
pytestmark = pytest.mark.skipif(not SOURCE, reason="LLAMA_CPP_SOURCE does not name llama.cpp's source")
# It knows tokenizers by their hashes, and so none of the tiny ones. Qwen3.5's projections are kept apart, as ours are.
_WITHOUT_VOCABULARY = """
import sys
import convert_hf_to_gguf as converter
from conversion.llama import LlamaModel
LlamaModel.set_vocab = lambda self: None  # Ministral 3's class hands its work to one of these
choose = converter.get_model_class
converter.get_model_class = lambda *a, **k: type("Model", (found := choose(*a, **k),), {
    "model_arch": found.model_arch, "set_vocab": lambda self: None, "_SHARED_INPUT_MERGES": ()
})
converter.main()
"""
# We write these otherwise, to the same effect: see `folding.py` and `metadata.py`.
_SCALED = ("attn_q.", "attn_q_b.", "attn_q_norm.")
_OTHER_FORM = ("rope_freqs", "rope_factors", "attn_kv_b", "attn_k_b", "attn_v_b")
_UNROTATED = {"smollm3": ("blk.3.attn_q.weight", "blk.3.attn_k.weight")}  # without RoPE, the order of rows is free
# The converter requires fields that transformers has defaults for.
_AS_PUBLISHED = {
    "ministral3": {
        "rope_parameters": tiny.CONFIGS["ministral3"]["rope_parameters"] | {"mscale": 1, "mscale_all_dim": 1}
    }
}
_OTHER_KEYS = ("context_length", "rope.dimension_sections")
_OTHER_KEYS_OF = {
    "deepseek_v3": ("attention.head_count_kv", "attention.key_length", "attention.value_length", "feed_forward_length"),
    "qwen2_moe": ("feed_forward_length",),
    "qwen3_moe": ("feed_forward_length",),
    "qwen3_5_moe_text": ("feed_forward_length",),
}


def tensors(file):
    return {
        tensor.name: tensor.data.squeeze()
        for tensor in file.tensors
        if not any(part in tensor.name for part in _OTHER_FORM)
    }


@pytest.mark.parametrize("family", [family for family in tiny.CONFIGS if family != "gpt2"])
def test_tensors_and_sizes_equal_the_converters(zoo, family, tmp_path):
    model = zoo.model(family, **_AS_PUBLISHED.get(family, {}))
    command = [
        sys.executable,
        "-c",
        _WITHOUT_VOCABULARY,
        model,
        "--outtype",
        "f32",
        "--outfile",
        tmp_path / "model.gguf",
        *(["--no-mtp"] if family.startswith("qwen3_5") else []),
    ]
    done = subprocess.run(command, cwd=SOURCE, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-600:]
    ours, theirs = (
        gguf.GGUFReader(folder / "model.gguf") for folder in (TARGETS["llama_cpp"].build(zoo, model)[0], tmp_path)
    )
    architecture = theirs.fields["general.architecture"].contents()
    assert ours.fields["general.architecture"].contents() == architecture
    written, expected = tensors(ours), tensors(theirs)
    assert written.keys() == expected.keys()
    for name, values in expected.items():
        if "token_embd" in name:  # for Gemma, the converter drops the rows that the tokenizer has no token for
            written[name] = written[name][: len(values)]
        if name in _UNROTATED.get(family, ()):
            written[name], values = (rows[np.argsort(rows[:, 0])] for rows in (written[name], values))
        gains = np.float32(1)
        if any(part in name for part in _SCALED):
            gains = written[name] / values if values.ndim == 1 else (written[name] / values)[:, :1]
            assert len(np.unique(gains.round(3))) <= 2, name
        np.testing.assert_allclose(written[name], values * gains, rtol=1e-5, atol=1e-6, err_msg=name)
    spared = {f"{architecture}.{key}" for key in (*_OTHER_KEYS, *_OTHER_KEYS_OF.get(family, ()))}
    shared = [key for key in ours.fields.keys() & theirs.fields.keys() - spared if key.startswith(architecture)]
    assert len(shared) > 5
    for key in shared:
        assert np.all(np.equal(ours.fields[key].contents(), theirs.fields[key].contents())), key
