"""OpenVINO GenAI, in a process of its own.

Its pipelines make Cores and free them in any order, after which a signal crashes the process; see `core`.
"""

import json
import subprocess
import sys

_GENERATE = """
import json, sys
import numpy as np, openvino, openvino_genai

path, properties, prompts, count = json.loads(sys.argv[1])
pipeline = openvino_genai.LLMPipeline(path, "CPU", **properties)

def answer(prompt):
    if isinstance(prompt, str):
        return str(pipeline.generate(prompt, max_new_tokens=count))
    return pipeline.generate(openvino.Tensor(np.array([prompt], np.int64)), max_new_tokens=count).tokens

print("\\n" + json.dumps([answer(prompt) for prompt in prompts]))
"""


def genai_answers(path, prompts, max_new_tokens, **properties):
    """For a prompt that is text, a text. For one of ids, the ids of each beam."""
    request = json.dumps([str(path), properties, prompts, max_new_tokens])
    return json.loads(subprocess.check_output([sys.executable, "-c", _GENERATE, request]).splitlines()[-1])
