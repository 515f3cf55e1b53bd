import json
import os
import time
from pathlib import Path

import numpy as np
import torch
from torch.nn.functional import pad

from tensorrt_llm import mpi_rank, mpi_world_size
from tensorrt_llm._lora import engine_updates, read_adapter
from tensorrt_llm._standin import RELEASE, VERSION, checked, decode, load_ranks, require

require(RELEASE < (1, 3), "ModelRunnerCpp was removed in 1.3")
_VOCAB_PADDING = 8  # as under tensor parallelism


class Executor:
    """The leader can serve only while every other rank waits in `shutdown`."""

    def __init__(self):
        self.meeting = Path(os.environ.get("STANDIN_MEETING", "."))

    def await_followers(self):
        deadline = time.monotonic() + 30
        while not all((self.meeting / str(rank)).exists() for rank in range(1, mpi_world_size())):
            require(time.monotonic() < deadline, "a rank is not serving")
            time.sleep(0.01)

    def shutdown(self):
        if mpi_world_size() > 1:
            (self.meeting / str(mpi_rank())).touch()
            while not (self.meeting / "0").exists():
                time.sleep(0.02)


class ModelRunnerCpp:
    @classmethod
    def from_dir(cls, engine_dir, **given):
        checked("ModelRunnerCpp.from_dir", given | {"engine_dir": engine_dir})
        self, config = cls(), json.loads(Path(engine_dir, "config.json").read_text())
        self.built, self.given, self.session = config["build_config"], given, Executor()
        require(config["version"] == VERSION, "Failed to deserialize cuda engine")
        require(config["pretrained_config"]["mapping"]["world_size"] == mpi_world_size(), "mpiSize == tp * pp")
        require(given.get("rank", 0) == mpi_rank(), "rank == world_config.rank")
        packed = self.built.get("remove_input_padding") != "disable" and self.built.get("kv_cache_type") != "continuous"
        require(packed and self.built.get("gpt_attention_plugin") != "disable", "requires packed input and paged cache")
        self.model = load_ranks(Path(engine_dir), config["pretrained_config"])
        require(bool(given.get("lora_dir")) == ("lora_plugin" in self.built), "LoRA weights and plugin go together")
        self.checkpoint = config["pretrained_config"]
        folders = given.get("lora_dir") or ()
        self.adapters = {"-1": None} | {str(uid): self.read_adapter(folder) for uid, folder in enumerate(folders)}
        return self

    def read_adapter(self, folder):
        """runtime/model_runner_cpp.py takes the table of module names from the engine's config.json."""
        table, targets = self.built["lora_config"]["trtllm_modules_to_hf_modules"], self.built["lora_target_modules"]
        weights = read_adapter(folder, table, targets, self.built["max_lora_rank"], swap=True)
        return engine_updates(self.model, weights, targets, self.checkpoint["quantization"]["quant_algo"])

    def generate(self, batch_input_ids, **given):
        checked("ModelRunnerCpp.generate", given | {"batch_input_ids": batch_input_ids})
        if mpi_rank():
            return []
        self.session.await_followers()
        built, prompts = self.built, [row.tolist() for row in batch_input_ids]
        longest, end = max(map(len, prompts)), given["end_id"]
        require(len(prompts) <= built["max_batch_size"], "Input batch size exceeds the engine's limit")
        require(longest <= built["max_input_len"], "Maximum input length exceeds the engine's limit")
        require(longest + given["max_new_tokens"] <= built["max_seq_len"], "Maximum length exceeds the engine's limit")
        require(given.get("num_beams", 1) <= built["max_beam_width"], "Num beams exceeds the engine's limit")
        results = [self._request(row, ids, given) for row, ids in enumerate(prompts)]
        # The end token is not counted, though a stop word is.
        rows = [
            [ids + (answer[:-1] if answer[-1] == end else answer) for answer in answers]
            for ids, (answers, _, _) in zip(prompts, results, strict=True)
        ]

        def filled(steps):
            cut = [[beam[: len(ids) + steps] for beam in row] for ids, row in zip(prompts, rows, strict=True)]
            full = [[beam + [end] * (built["max_seq_len"] - len(beam)) for beam in row] for row in cut]
            return torch.tensor(full, dtype=torch.int32)

        steps = max(len(beam) - len(ids) for ids, row in zip(prompts, rows, strict=True) for beam in row)
        if given.get("streaming"):
            require(not given.get("return_dict"), "the stand-in streams plain ids only")
            return map(filled, range(1, steps + 1))
        if not given.get("return_dict"):
            return filled(steps)
        logits = built.get("gather_context_logits") or given.get("output_generation_logits")
        if logits and self.checkpoint["mapping"]["pp_size"] > 1:
            # runtime/model_runner.py: `_prepare_outputs` waits for logits that the last stage never sends.
            time.sleep(600)
        found = {"output_ids": filled(steps)}
        if given.get("output_sequence_lengths"):
            found["sequence_lengths"] = torch.tensor([[len(beam) for beam in row] for row in rows], dtype=torch.int32)
        if built.get("gather_context_logits"):
            # The real one, too, cuts a padded batch as if it were packed.
            padded = [pad(context, (0, _VOCAB_PADDING, 0, longest - len(context))) for _, context, _ in results]
            sizes = [len(ids) for ids in prompts]
            found["context_logits"] = list(torch.cat(padded)[: sum(sizes)].split(sizes))
        if given.get("output_generation_logits"):
            require(self.given.get("gather_generation_logits"), "gather_generation_logits must be enabled at load")
            padded = [pad(logits, (0, _VOCAB_PADDING, 0, steps - len(logits))) for _, _, logits in results]
            found["generation_logits"] = torch.stack(padded)[:, None]
        return found

    def _request(self, row, ids, given):
        own = {name: given[f"{name}_list"][row] for name in ("stop_words", "bad_words") if f"{name}_list" in given}
        table = None
        if "prompt_table" in given:
            table = torch.from_numpy(np.load(given["prompt_table"])[int(given["prompt_tasks"].split(",")[row])])
            room = self.built.get("max_prompt_embedding_table_size", 0) // self.built["max_batch_size"]
            require(len(table) <= room, "the prompt table is too large")
        lora = self.adapters[given["lora_uids"][row]] if "lora_uids" in given else None
        return decode(self.model, ids, given | own | {"seed": given.get("random_seed")}, lora, table)
