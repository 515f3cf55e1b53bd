"""Small tasks for lm-evaluation-harness, in YAML files with local data."""

import json

from tests.support import tiny

_COMMON = """\
dataset_path: json
dataset_kwargs:
  data_files: {test: rows-*.jsonl}
test_split: test
doc_to_text: !function words.question
"""
_TASKS = {
    "choose": """\
output_type: multiple_choice
doc_to_choice: choices
doc_to_target: gold
metric_list: [{metric: acc}, {metric: acc_norm}]
""",
    "write": """\
output_type: generate_until
num_fewshot: 1
doc_to_target: "{{choices[gold]}}"
generation_kwargs: {until: ["er", "\\n"], max_gen_toks: 8}
process_results: !function words.even
metric_list: [{metric: even, aggregation: mean, higher_is_better: true}]
""",
    "read": """\
output_type: loglikelihood_rolling
doc_to_target: "{{query * 12}}"
metric_list: [{metric: bits_per_byte}]
""",
}
_CODE = """\
def question(row):
    return row["query"] + ":"


def even(row, answers):
    return {"even": len(answers[0]) % 2 == 0}
"""


def write_tasks(folder):
    """Returns each task's file by its name."""
    folder.mkdir(parents=True, exist_ok=True)
    for part in range(2):
        rows = [
            {
                "query": query[:24].strip(),
                "choices": [one[:9].strip() for one in tiny.sentences(3, seed=seed)],
                "gold": 1,
            }
            for seed, query in enumerate(tiny.sentences(6, seed=part))
        ]
        (folder / f"rows-{part}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "words.py").write_text(_CODE)
    (folder / "common.yaml").write_text(_COMMON)
    for name, text in _TASKS.items():
        (folder / f"{name}.yaml").write_text(f"include: common.yaml\ntask: {name}\n{text}")
    return {name: folder / f"{name}.yaml" for name in _TASKS}
