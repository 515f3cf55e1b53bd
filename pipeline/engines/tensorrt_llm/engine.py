"""What the TensorRT-LLM engine takes."""

import json
import os
import shlex
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipeline.engines.base import STRICT_KL, Capabilities, Engine, Missing, Target
from pipeline.engines.tensorrt_llm.client import COMMAND_VARIABLE, resolve_command
from pipeline.engines.tensorrt_llm.families import FAMILIES, ON_PYTORCH, ON_TENSORRT
from pipeline.engines.tensorrt_llm.install import INSTALL, backend_of, backends_of, find_install
from pipeline.engines.tensorrt_llm.options import LAYOUT, Options
from pipeline.errors import UnsupportedError
from pipeline.formats import CheckpointRequirements
from pipeline.limits import Limits
from pipeline.machine import Hardware
from pipeline.models.decoder import Model

if TYPE_CHECKING:
    from pipeline.engines.jobs import BuildJob, OpenJob
    from pipeline.manifest import Manifest
    from pipeline.quantization.job import CalibrateJob
    from pipeline.runtime.runner import Runner

_WAY_OUT = "Or use engine=aoti, which needs only PyTorch."
_OLDEST_SM = 80


class TensorRtLlm(Engine[Options]):
    name = "tensorrt_llm"
    title = "TensorRT-LLM"
    options = Options
    capabilities = Capabilities(
        features=frozenset().union(*FAMILIES.values()),
        families=FAMILIES,
        named_formats=("none", "int8", "int4", "int4_awq", "int4_gptq", "int8_sq", "fp8", "w4a8_awq", "nvfp4"),
        kv_caches=("none", "fp8"),
        group_sizes=(128, 64),
        dtypes=("float32", "float16", "bfloat16"),
        runtime_lora=True,
        prompt_table=True,
    )
    libraries = ()  # they belong to another interpreter; see `toolchain`

    def capabilities_with(self, options: Options) -> Capabilities:
        if backend_of(options) == "tensorrt":
            return replace(
                self.capabilities,
                families=ON_TENSORRT,
                # Its checkpoint comes from TensorRT-LLM's own quantizer.
                named_formats=tuple(name for name in self.capabilities.named_formats if name != "int4_gptq"),
                prompt_table=options.max_prompt_embedding_table_size > 0,
            )
        return replace(
            self.capabilities,
            families=ON_PYTORCH,
            named_formats=("none", "int4_awq", "int4_gptq", "fp8", "w4a8_awq", "nvfp4"),
            dtypes=("float16", "bfloat16"),
            prompt_table=False,
        )

    def missing(self, options: Options) -> list[Missing]:
        found = find_install(options)
        if found.absence:
            remedy = (
                f"Run `{INSTALL}` on a GPU host, or name an install's Python "
                f"in engine.command or ${COMMAND_VARIABLE}. {_WAY_OUT}"
            )
            return [Missing(f"TensorRT-LLM is not installed: {found.absence}", remedy)]
        backend = backend_of(options)
        ranks = options.world_size
        gpus = found.gpus
        missing = []
        if backend not in found.backends:
            missing += [
                Missing(
                    f"TensorRT-LLM {found.version} has no {backend} backend that Enginesmith can use.",
                    f"Set engine.backend={found.backends[0]}, or run `{INSTALL}` for 1.2, which has both.",
                )
            ]
        elif backend == "tensorrt":
            if "trtllm-build" not in found.programs:
                missing += [Missing("TensorRT-LLM's trtllm-build is not on its PATH.", f"Run `{INSTALL}` again.")]
            if ranks > 1 and options.mpirun[0] not in found.programs:
                missing += [Missing(f"{ranks} ranks need {options.mpirun[0]}.", "Run `apt-get install openmpi-bin`.")]
        if not gpus:
            missing += [Missing("TensorRT-LLM sees no NVIDIA GPU.", f"Check `nvidia-smi`. {_WAY_OUT}")]
        elif gpus[0].sm < _OLDEST_SM:
            missing += [
                Missing(f"TensorRT-LLM needs SM {_OLDEST_SM}; the {gpus[0].name} is SM {gpus[0].sm}.", _WAY_OUT)
            ]
        elif len(gpus) < ranks:
            missing += [
                Missing(
                    f"The engine's world size is {ranks}, but TensorRT-LLM sees {len(gpus)} GPU(s).",
                    "Lower engine.tensor_parallel or engine.pipeline_parallel, or check CUDA_VISIBLE_DEVICES.",
                )
            ]
        if (started := os.environ.get("OMPI_COMM_WORLD_SIZE", "1")) != "1":
            missing += [
                Missing(
                    f"Enginesmith was started under mpirun, with a world size of {started}.",
                    f"Start it once, without mpirun: it starts the engine's {ranks} rank(s) itself.",
                )
            ]
        return missing

    def check_model(self, model: Model, limits: Limits, capabilities: Capabilities) -> None:
        if capabilities.families == ON_TENSORRT and model.family in ON_PYTORCH:
            if model.family not in ON_TENSORRT:
                raise UnsupportedError(
                    f"The tensorrt backend does not take the {model.family} family.", "Set engine.backend=pytorch."
                )
            if model.published_as or model.left_out:
                raise UnsupportedError(
                    "The tensorrt backend's converter reads only a plain language model in floats.",
                    "Set engine.backend=pytorch.",
                )
        super().check_model(model, limits, capabilities)

    def check(self, target: Target[Options]) -> None:
        from pipeline.engines.tensorrt_llm.refusals import check_target

        check_target(target, backend_of(target.options), find_install(target.options))

    def requirements(self, target: Target[Options]) -> CheckpointRequirements:
        options = target.options
        dtype = options.dtype_for(target.model)
        if backend_of(options) == "pytorch":
            # This backend computes in whatever type the checkpoint's config names. It loads the scales of an
            # NVFP4 cache only, and gives an FP8 cache a scale of 1.
            return CheckpointRequirements(dtype=dtype, kv_scales="one", signed_scales=False)
        settings = {
            "command": list(options.command),
            "tensor_parallel": options.tensor_parallel,
            "pipeline_parallel": options.pipeline_parallel,
            "toolchain": self.toolchain(options),
            "hardware": self.hardware(options).plain(),
        }
        return CheckpointRequirements(layout=LAYOUT, dtype=dtype, settings=settings)

    def device(self, options: Options) -> str:
        return "cuda"

    def gpus(self, options: Options) -> int:
        return options.world_size

    def toolchain(self, options: Options) -> dict[str, str]:
        return dict(find_install(options).versions)

    def hardware(self, options: Options) -> Hardware:
        gpus = find_install(options).gpus
        return Hardware(device="cuda", name=gpus[0].name, sm=str(gpus[0].sm)) if gpus else Hardware(device="cuda")

    def precision_tags(self, options: Mapping[str, Any], platform: Mapping[str, str]) -> list[str]:
        backend = options.get("backend", "auto")
        if backend == "auto":
            backend = backends_of(platform.get("tensorrt_llm", "missing"))[0]
        flags = options.get("build_flags") or {}
        choices = {
            "pytorch": backend == "pytorch",
            # Fused attention multiplies in 16 bits, or in FP8 for an FP8 model.
            "no_fmha": options.get("context_fmha") is False,
            "no_fp8_fmha": flags.get("use_fp8_context_fmha") == "disable",
            f"logits_{flags.get('logits_dtype')}": "logits_dtype" in flags,
            "allreduce_fp8": (options.get("llm_args") or {}).get("allreduce_strategy") == "LOWPRECISION",
        }
        return [tag for tag, chosen in choices.items() if chosen]

    def commands(self, manifest: "Manifest") -> list[list[str]]:
        return [manifest.details["serve"], *manifest.details.get("commands", ())]

    def caveats(self, manifest: "Manifest") -> list[str]:
        if not manifest.adapters:
            return []
        path = f"{manifest.details['backend']}/lora/0"
        request = {"lora_request": {"lora_name": "0", "lora_int_id": 0, "lora_path": path}}
        return [
            f"trtllm-serve runs the base model, unless a request has {json.dumps(request)}. "
            "For an adapter that always applies, build with lora.mode=merged."
        ]

    def shell_setup(self, options: Options) -> list[str]:
        command = resolve_command(options.command)
        lines = [f"export {COMMAND_VARIABLE}={shlex.quote(shlex.join(command))}"]
        server = find_install(options).programs.get("trtllm-serve")
        if server and Path(server).exists():  # a container's is not on this host
            lines.append(f'export PATH="$PATH":{shlex.quote(str(Path(server).parent))}')
        return lines

    def max_engine_kl(self, target: Target[Options]) -> float:
        """Estimates, not measurements: 16-bit kernels, and their rounding of activations."""
        if target.options.strict:
            return STRICT_KL
        return 0.05 if target.recipe.calibrated else 0.01

    def calibrate(self, job: "CalibrateJob") -> None:
        from pipeline.engines.tensorrt_llm.checkpoint import calibrate

        calibrate(job)

    def build(self, job: "BuildJob[Options]") -> dict[str, Any]:
        from pipeline.engines.tensorrt_llm.build import build

        return build(job)

    def open(self, job: "OpenJob[Options]") -> "Runner":
        from pipeline.engines.tensorrt_llm.runner import open_runner

        return open_runner(job)


ENGINE = TensorRtLlm()
