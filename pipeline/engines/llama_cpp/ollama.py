"""A Modelfile. Without one, Ollama replaces the chat template by the nearest that it has built in."""

import json
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from itertools import product
from pathlib import Path

from pipeline.engines.llama_cpp.engine import FIRST_ADAPTER, MODEL_FILE, MODELFILE
from pipeline.errors import InputError
from pipeline.files import write_text
from pipeline.manifest import Manifest
from pipeline.sources.sampling_defaults import sampling_defaults
from pipeline.text.tokenizer import Tokenizer

Joints = dict[tuple[str, str], str]  # the text between two turns, by their roles
_START = "start"
_END = "end"
_DATES = (datetime(2026, 1, 1), datetime(2027, 2, 2))  # a text that holds the date is not fixed
_SHAPES = [[*opening, "user", *["assistant", "user"] * turns] for opening in ([], ["system"]) for turns in range(3)]


def write_modelfile(folder: Path, manifest: Manifest) -> list[str]:
    """Returns a caveat if the template cannot be put in Ollama's terms."""
    tokenizer = Tokenizer.read(folder)
    lines = [f"FROM ./{MODEL_FILE}"]
    if manifest.adapters:
        lines.append(f"ADAPTER ./{FIRST_ADAPTER}")
    joints = find_joints(tokenizer) if tokenizer.chat_template else None
    if joints:
        lines.append(f'TEMPLATE """{_go_template(joints, tokenizer)}"""')
    # Its own default is a penalty of 1.1.
    defaults = {"repetition_penalty": 1.0} | sampling_defaults(folder)
    parameters = {key.replace("repetition", "repeat"): value for key, value in defaults.items()}
    lines += [
        f"PARAMETER {key} {value}" for key, value in (parameters | {"num_ctx": manifest.limits.max_seq_len}).items()
    ]
    ends = (tokenizer.decode([token], special_tokens=True) for token in manifest.end_ids)
    lines += [f'PARAMETER stop "{end}"' for end in ends if end and end.isprintable() and '"' not in end]
    write_text(folder / MODELFILE, "\n".join(lines) + "\n")
    if joints or not tokenizer.chat_template:
        return []
    return [
        f"{MODELFILE} has no TEMPLATE, since this model's is more than fixed texts between turns. Ollama may use "
        "another: start it with OLLAMA_GO_TEMPLATE=0, and check it with `enginesmith verify --url`."
    ]


def find_joints(tokenizer: Tokenizer) -> Joints | None:
    """Ollama takes only Go templates, so ours is run on marked turns. None if it is more than texts between them."""
    joints: Joints = {}
    for roles, today in product(_SHAPES, _DATES):
        try:
            found = _joints_of(replace(tokenizer, today=today), roles)
        except InputError:  # a template may refuse a system turn
            continue
        if found is None or any(joints.setdefault(pair, text) != text for pair, text in found):
            return None
    return joints if (_START, "user") in joints else None


def _joints_of(tokenizer: Tokenizer, roles: Sequence[str]) -> list[tuple[tuple[str, str], str]] | None:
    marks = [f"Enginesmith{number}Mark" for number in range(len(roles))]
    rest = tokenizer.render([{"role": role, "content": mark} for role, mark in zip(roles, marks, strict=True)])
    texts = []
    for mark in marks:
        if rest.count(mark) != 1:
            return None
        before, _, rest = rest.partition(mark)
        texts.append(before)
    return list(zip(zip([_START, *roles], [*roles, _END], strict=True), [*texts, rest], strict=True))


def _go_template(joints: Joints, tokenizer: Tokenizer) -> str:
    prefix = tokenizer.decode(tokenizer.prefix, special_tokens=True)  # Ollama adds it by itself

    def literal(text: str) -> str:
        return f"{{{{ {json.dumps(text, ensure_ascii=False)} }}}}"

    lines = [f'{{{{- $last := "{_START}" }}}}', "{{- range .Messages }}"]
    for (earlier, later), text in joints.items():
        if later != _END:
            own = literal(text.removeprefix(prefix) if earlier == _START else text)
            lines.append(f'{{{{- if and (eq $last "{earlier}") (eq .Role "{later}") }}}}{own}{{{{ end }}}}')
    lines += ["{{- .Content }}{{ $last = .Role }}", "{{- end }}"]
    lines.append(f'{{{{- if eq $last "user" }}}}{literal(joints["user", _END])}{{{{ end }}}}')
    return "\n".join(lines)
