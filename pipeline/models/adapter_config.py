"""Every option of `adapter_config.json` is honoured or refused here, before any weights move."""

from typing import Any

from pipeline.errors import UnsupportedError

# These describe training, or choose the modules, which the adapter's tensors then show.
_DESCRIPTIVE = {
    "auto_mapping",
    "base_model_name_or_path",
    "ensure_weight_tying",
    "eva_config",
    "exclude_modules",
    "fan_in_fan_out",
    "inference_mode",
    "layers_pattern",
    "layers_to_transform",
    "lora_dropout",
    "megatron_core",
    "peft_version",
    "qalora_group_size",
    "revision",
    "runtime_config",
    "target_modules",
    "task_type",
}
_HONOURED = {"peft_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "init_lora_weights"}
_MERGED_ONLY = {"use_dora", "bias", "lora_bias", "modules_to_save", "trainable_token_indices", "target_parameters"}
# The other initialisations (PiSSA, OLoRA, LoftQ, CorDA) also rewrite the base weights.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")


def check_adapter_config(config: dict[str, Any], mode: str, source: str) -> None:
    def refuse(key: str, remedy: str) -> UnsupportedError:
        return UnsupportedError(f"Adapter {source}: {key}={config.get(key)!r} is not supported in {mode} mode.", remedy)

    if config.get("peft_type") != "LORA":
        raise refuse("peft_type", "lora.sources takes LoRA adapters; give a prompt table to `generate` instead.")
    if config.get("init_lora_weights", True) not in _PLAIN_STARTS:
        raise refuse("init_lora_weights", "Convert it to a plain LoRA with PEFT's `save_pretrained`.")
    for key, value in config.items():
        if key in _DESCRIPTIVE | _HONOURED or not value or value == "none":
            continue
        if key not in _MERGED_ONLY:
            raise refuse(key, "Merge the adapter with PEFT yourself, and give the result as model.source.")
        if mode != "merged":
            raise refuse(key, "Set lora.mode=merged.")
