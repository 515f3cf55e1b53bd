"""What the GPU benchmarks share: scratch projects that run `dvc repro`, and text that needs no download."""

import json
import os
import random
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import torch
import yaml
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

ROOT = Path(__file__).resolve().parent.parent
_SHIPPED = ("dvc.yaml", "params.yaml", ".dvcignore", ".gitignore", ".dvc/config", ".dvc/stage", ".dvc/.gitignore")


class Workspace:
    """A copy of this project with `engine=aoti`. It has a DVC cache to itself: runs that share one can damage it."""

    def __init__(self, root: Path, quantize: str, settings: dict[str, Any]) -> None:
        self.root = root
        self.seconds: dict[str, float] = {}
        for name in ("pipeline", "conf"):
            shutil.copytree(ROOT / name, root / name)
        for name in (*_SHIPPED, "artifacts/.gitignore"):
            (root / name).parent.mkdir(exist_ok=True)
            shutil.copy(ROOT / name, root / name)
        (root / ".dvc/config.local").write_text("[core]\nno_scm = true\n")
        (root / "conf/model").mkdir(exist_ok=True)
        (root / "conf/model/local.yaml").write_text(yaml.safe_dump({"source": str(root.parent / "model")}))
        config = yaml.safe_load((root / "conf/config.yaml").read_text())
        choices = {"model": "local", "quantize": quantize, "engine": "aoti"}
        for entry in config["defaults"]:
            if isinstance(entry, dict):
                entry.update({group: choices[group] for group in entry if group in choices})
        texts = {f"{key}.source": str(root.parent / f"{key}.jsonl") for key in ("quantize.calib", "evaluate")}
        for dotted, value in (texts | {"golden.chat_template": False} | settings).items():
            *parents, name = dotted.split(".")
            node = config
            for parent in parents:
                node = node.setdefault(parent, {})
            node[name] = value
        (root / "conf/config.yaml").write_text(yaml.safe_dump(config, sort_keys=False))

    def start_from(self, other: "Workspace") -> None:
        """Take the stages that it has run so far."""
        shutil.copytree(other.root / ".dvc/cache", self.root / ".dvc/cache", copy_function=os.link)

    def repro(self, *arguments: str) -> None:
        """Adds the time of each stage, DVC's hashing included, to `seconds`."""
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        process = subprocess.Popen(
            [sys.executable, "-u", "-m", "dvc", "repro", *arguments],
            cwd=self.root,
            env=os.environ | {"PATH": path},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        stage = "configure"
        last = time.monotonic()
        with (self.root / "repro.log").open("a", buffering=1) as log:
            for line in process.stdout or ():
                log.write(line)
                now = time.monotonic()
                self.seconds[stage] = self.seconds.get(stage, 0) + now - last
                stage = found[1] if (found := re.match(r"Running stage '(\w+)'", line)) else stage
                last = now
        if process.wait():
            raise SystemExit(f"dvc repro failed in {self.root}:\n{(self.root / 'repro.log').read_text()[-2000:]}")

    def metrics(self, name: str) -> dict[str, Any]:
        return json.loads((self.root / f"artifacts/metrics/{name}.json").read_text())


def prepare_text(folder: Path, megabytes: int, vocab: int) -> tuple[list[str], PreTrainedTokenizerFast]:
    """Write calibration and evaluation files from torch's own sources. Returns other files, and a tokenizer."""
    paths = sorted(Path(torch.__file__).parent.rglob("*.py"))
    random.Random(0).shuffle(paths)
    texts = []
    size = 0
    while size < megabytes * 1e6 and paths:
        texts.append(paths.pop().read_text(errors="replace")[:40000])
        size += len(texts[-1])
    held_out = texts[:100]
    rest = texts[100:]
    folder.mkdir(parents=True)
    for name, documents in (("evaluate", [text[:2000] for text in held_out]), ("quantize.calib", rest[:400])):
        lines = (json.dumps({"text": text}) + "\n" for text in documents if text.strip())
        (folder / f"{name}.jsonl").write_text("".join(lines))
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab,
        special_tokens=["<unk>", "<s>", "</s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(rest[:200], trainer)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="<unk>", bos_token="<s>", eos_token="</s>")
    tokenizer.save_pretrained(folder / "model")
    return rest, tokenizer


def print_table(rows: list[dict[str, Any]]) -> None:
    columns = list(dict.fromkeys(key for row in rows for key in row))
    for cells in (columns, ["---"] * len(columns), *([row.get(key, "") for key in columns] for row in rows)):
        print("|", " | ".join(map(str, cells)), "|")
    print(flush=True)
