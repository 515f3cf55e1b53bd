"""Makes an engine folder: the engine's own files, the tokenizer, the adapters, the licences and the manifest."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from pipeline.checkpoints.info import FOLDS_FILE, CheckpointInfo
from pipeline.engines.jobs import LORA, BuildJob
from pipeline.engines.opening import open_engine
from pipeline.engines.options import EngineOptions
from pipeline.engines.registry import engine
from pipeline.files import copy_files, write_json
from pipeline.limits import Limits
from pipeline.machine import Hardware
from pipeline.manifest import Manifest, hash_files
from pipeline.memory import release_memory
from pipeline.runtime.runner import BASE, Prompt, Sampling
from pipeline.sources.licences import licence_files
from pipeline.sources.repository import local_weight_files, read_origin
from pipeline.sources.sampling_defaults import GENERATION_CONFIG, generation_config
from pipeline.text.tokenizer import Tokenizer


def build_engine(
    checkpoint: Path,
    output: Path,
    options: EngineOptions,
    limits: Limits,
    adapters: Sequence[Path] = (),
    tokenizer: Tokenizer | None = None,
    further_end_ids: Sequence[int] = (),
) -> Manifest:
    """Build into the folder `output`, then open the result and run it once. `tokenizer` replaces the checkpoint's."""
    info = CheckpointInfo.read(checkpoint)
    info = replace(info, end_ids=tuple(dict.fromkeys((*info.end_ids, *further_end_ids))))
    declared = engine(options.name)
    tokenizer = tokenizer or Tokenizer.read(checkpoint)
    tokenizer.write(output)
    write_json(output / GENERATION_CONFIG, generation_config(info.end_ids, info.sampling))
    copy_files(checkpoint, list(info.licences), output)
    copies = tuple(output / LORA / str(uid) for uid in range(len(adapters)))
    for source, copy in zip(adapters, copies, strict=True):
        weights = local_weight_files(source, "adapter_model")
        copy_files(source, ["adapter_config.json", *weights, *licence_files(source)], copy)
    if adapters and (checkpoint / FOLDS_FILE).exists():
        copy_files(checkpoint, [FOLDS_FILE], output / LORA)
    job = BuildJob(
        checkpoint=checkpoint,
        info=info,
        options=options,
        limits=limits,
        tokenizer=tokenizer,
        adapters=copies,
        output=output,
    )
    details = declared.build(job)
    manifest = Manifest(
        engine=options.name,
        options=options.plain(),
        origin=info.origin,
        model=info.model,
        model_config=info.model_config,
        recipe=info.recipe,
        limits=limits,
        vocab_size=info.model.vocab,
        end_ids=info.end_ids,
        adapters=tuple(read_origin(folder) for folder in adapters),
        merged_adapters=info.merged_adapters,
        toolchain=declared.toolchain(options),
        hardware=Hardware(device="cpu") if declared.portable(options) else declared.hardware(options),
        details=details,
        files=hash_files(output),
        notes=(*info.notes, *declared.notes),
        search=info.search,
    )
    manifest.write(output)
    release_memory()
    with open_engine(output, verify=False) as runner:
        ids = tokenizer.encode("Hello")[: min(limits.max_input_len, limits.max_seq_len - 2)]
        runner.generate([Prompt(ids, uid) for uid in range(BASE, len(adapters))], Sampling(max_new_tokens=2))
    return manifest
