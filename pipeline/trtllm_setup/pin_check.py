"""Tries the pinned packages with no GPU. TensorRT and the CUDA 13 libraries are left out, and torch is PyPI's."""

import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file

from pipeline.console import working
from pipeline.engines.tensorrt_llm.checkpoint import write_calibration, write_view
from pipeline.engines.tensorrt_llm.client import Worker
from pipeline.engines.tensorrt_llm.readback import check_engine_checkpoint
from pipeline.errors import ArtifactError
from pipeline.files import read_json
from pipeline.formats import Quantization
from pipeline.quantization.job import CalibrateJob
from pipeline.trtllm_setup import quantize_script, samples
from pipeline.trtllm_setup.host import python_lacks
from pipeline.trtllm_setup.installing import install_pins, require_none

_RECIPE = Quantization(format="fp8", kv_cache="fp8")
_FP8_ERROR = 0.05  # relative; three bits of mantissa give about 0.027
_REMEDY = "Mend the pins in pipeline/trtllm_setup/pins."


def check_pins(python: str, environment: Path | None) -> dict[str, str]:
    """Returns the versions that were tried. Without `environment`, the install is deleted afterwards."""
    require_none(python_lacks(python, native=False))
    with tempfile.TemporaryDirectory() as scratch:
        folder = (environment or Path(scratch)).absolute()
        install_pins(python, folder, "python.txt")
        with Worker([str(folder / "bin/python")], exactly=True) as worker, working("Quantizing a small Phi-3"):
            return _quantize(worker)


def _quantize(worker: Worker) -> dict[str, str]:
    tokenizer = samples.make_tokenizer()
    job = CalibrateJob(
        model=samples.make_model(worker.folder / "source", "phi3"),
        output=worker.folder / "checkpoint",
        recipe=_RECIPE,
        windows=samples.token_rows([32] * 4, seed=0),
    )
    write_view(job, worker.folder / "model", worker.folder / "merged", remote_code=False)
    write_calibration(job, worker.folder / "model", worker.folder / "calibration", tokenizer.backend.get_vocab_size())
    worker.start("program", {"command": ["python", quantize_script.__file__]})
    found = read_json(worker.folder / "found.json")
    if found["rows"] != job.windows:
        raise ArtifactError("The calibration file was read back as other tokens.", _REMEDY)
    check_engine_checkpoint(job.output, _RECIPE)
    _check_weights(job)
    return found["versions"]


def _check_weights(job: CalibrateJob) -> None:
    """The first MLP layer must be the model's own in FP8, with up before gate: adapters are laid out for that order."""
    gate, up = load_file(job.model / "model.safetensors")["model.layers.0.mlp.gate_up_proj.weight"].float().chunk(2)
    written = load_file(job.output / "rank0.safetensors")
    name = "transformer.layers.0.mlp.fc"
    rounded = written[f"{name}.weight"].view(torch.float8_e4m3fn).float() * written[f"{name}.weights_scaling_factor"]
    expected = torch.cat([up, gate])
    error = float((rounded - expected).norm() / expected.norm())
    if not error < _FP8_ERROR:
        raise ArtifactError(f"ModelOpt's {name} is {error:.0%} away from the model's weights.", _REMEDY)
