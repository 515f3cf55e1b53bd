"""What OpenVINO GenAI, and so Model Server, read beside the IR."""

from pathlib import Path

import openvino as ov
from openvino_tokenizers import convert_tokenizer
from transformers import PreTrainedTokenizerFast

from pipeline.engines.openvino.core import core
from pipeline.engines.openvino.engine import GENAI_EXAMPLE, unpaged_features
from pipeline.files import write_json, write_text
from pipeline.manifest import Manifest
from pipeline.text.embedded import SAMPLES
from pipeline.text.tokenizer import Tokenizer

_EXAMPLE = '''\
"""Answers a question with OpenVINO GenAI, at the precision that was measured. It needs `pip install openvino-genai`."""

import sys
from pathlib import Path

import openvino_genai

pipeline = openvino_genai.LLMPipeline(Path(__file__).parent, "CPU", **{properties!r})
print(pipeline.generate(sys.argv[1], max_new_tokens=100))
'''


def write_genai_files(folder: Path, manifest: Manifest) -> list[str]:
    """Returns a caveat if OpenVINO's tokenizer is not the model's."""
    write_json(folder / "config.json", manifest.model_config)
    properties = manifest.details["properties"]
    if unpaged_features(manifest.model):
        properties = properties | {"ATTENTION_BACKEND": "SDPA"}
    write_text(folder / GENAI_EXAMPLE, _EXAMPLE.format(properties=properties))
    remedy = f"Give GenAI token ids that were made with tokenizer.json, and not text as {GENAI_EXAMPLE} does."
    try:
        encoder, decoder = convert_tokenizer(PreTrainedTokenizerFast.from_pretrained(folder), with_detokenizer=True)
    except Exception as error:  # it raises whatever an unknown step of the tokenizer leads to
        return [f"OpenVINO cannot convert this tokenizer: {error} {remedy}"]
    ov.save_model(encoder, folder / "openvino_tokenizer.xml")
    ov.save_model(decoder, folder / "openvino_detokenizer.xml")
    encode = core().compile_model(encoder, "CPU")
    ours = Tokenizer.read(folder)
    differing = [name for name, text in SAMPLES.items() if encode([text])["input_ids"][0].tolist() != ours.encode(text)]
    return [f"OpenVINO's tokenizer differs from the model's on: {'; '.join(differing)}. {remedy}"] if differing else []
