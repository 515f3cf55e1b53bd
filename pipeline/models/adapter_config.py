"""Every option of `adapter_config.json` is honoured or refused here, before any weights move."""

import re
from types import NoneType
from typing import Any

from pipeline.errors import InputError, UnsupportedError

# These describe training, or choose the modules, which the adapter's tensors then show.
_DESCRIPTIVE = {
    "auto_mapping",
    "base_model_name_or_path",
    "ensure_weight_tying",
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
# These compute something other than a change of each weight, or need more than the adapter's folder.
_REFUSED = {
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "layer_replication",
    "megatron_config",
    "monteclora_config",
    "use_bdlora",
    "use_qalora",
}
_OF_TRAINING = {"astra_config", "corda_config", "eva_config", "loftq_config", "lora_ga_config", "velora_config"}
_KNOWN = _DESCRIPTIVE | _HONOURED | _MERGED_ONLY | _REFUSED | _OF_TRAINING
_KINDS = {
    "r": (int,),
    "lora_alpha": (int, float),
    "use_rslora": (bool, NoneType),
    "rank_pattern": (dict, NoneType),
    "alpha_pattern": (dict, NoneType),
    "target_modules": (list, str, NoneType),
}
_PLAIN_START = re.compile(r"true|false|gaussian|eva|orthogonal|mica|nora")
# These move a part of each base weight into the adapter, and PEFT repeats that when it loads one.
_SPLITTING_START = re.compile(r"pissa(_niter_\d+)?|olora")


def check_adapter_config(config: dict[str, Any], mode: str, source: str) -> None:
    def refuse(key: str, remedy: str) -> UnsupportedError:
        return UnsupportedError(f"Adapter {source}: {key}={config.get(key)!r} is not supported in {mode} mode.", remedy)

    if config.get("peft_type") != "LORA":
        raise refuse("peft_type", "lora.sources takes LoRA adapters; give a prompt table to `generate` instead.")
    _check_values(config, source)
    if not (splits_base(config) or _PLAIN_START.fullmatch(_start(config))):
        raise refuse(
            "init_lora_weights",
            "It changed the base weights in a way that its folder does not record. Merge it in the program that "
            "trained it, or convert it there with `save_pretrained(path_initial_model_for_weight_conversion=...)`.",
        )
    given = _given(config)
    for key in sorted(given & _REFUSED):
        raise refuse(key, "Merge the adapter with PEFT yourself, if it can, and give the result as model.source.")
    merged_only = sorted(given & _MERGED_ONLY) + ["init_lora_weights"] * splits_base(config)
    if merged_only and mode != "merged":
        raise refuse(merged_only[0], "Set lora.mode=merged.")


def splits_base(config: dict[str, Any]) -> bool:
    return bool(_SPLITTING_START.fullmatch(_start(config)))


def unknown_fields(config: dict[str, Any]) -> list[str]:
    """Those that are set by a later PEFT, or by another tool. PEFT loads the adapter without them."""
    return sorted(_given(config) - _KNOWN)


def known_settings(config: dict[str, Any]) -> dict[str, Any]:
    """For PEFT, with its defaults for what scales the update."""
    kept = {key: value for key, value in config.items() if key in _KNOWN - _OF_TRAINING}
    return {"r": 8, "lora_alpha": 8} | kept | ({} if splits_base(config) else {"init_lora_weights": True})


def _start(config: dict[str, Any]) -> str:
    return str(config.get("init_lora_weights", True)).lower()


def _given(config: dict[str, Any]) -> set[str]:
    return {key for key, value in config.items() if value and value != "none"}


def _check_values(config: dict[str, Any], source: str) -> None:
    for key, kinds in _KINDS.items():
        if key in config and type(config[key]) not in kinds:
            raise InputError(f"Adapter {source}: {key} cannot be {config[key]!r}.", "Mend adapter_config.json.")
