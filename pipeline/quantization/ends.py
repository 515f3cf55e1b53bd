"""What a calibration by GPTQ does after the last block."""

import numpy as np
import torch

from pipeline.console import working
from pipeline.errors import ArtifactError
from pipeline.files import link_file, write_json
from pipeline.models.decoder import Decoder
from pipeline.models.layered import Layered
from pipeline.models.passage import Passage
from pipeline.quantization import candidates
from pipeline.quantization.head import round_table
from pipeline.quantization.job import CalibrateJob
from pipeline.quantization.losses import estimate_losses
from pipeline.quantization.moments import Moments
from pipeline.quantization.progress import Progress, save_tensors


def head_moments(model: Layered, passage: Passage, *, diagonal: bool = False) -> Moments:
    moments = Moments(diagonal=diagonal)
    for number in range(len(passage)):
        moments.add(passage.finish(number, model.model.get_decoder()).last_hidden_state)
    return moments


def write_candidates(job: CalibrateJob, model: Layered, decoder: Decoder, progress: Progress, head: Moments) -> None:
    """See `candidates.py`."""
    folder = job.output / candidates.FOLDER
    folder.mkdir()
    hessian = head.hessian()
    save_tensors({"hessian": hessian}, folder / candidates.HEAD_HESSIAN)
    if not job.recipe.method.search:
        return
    for index in range(decoder.layers):
        link_file(progress.aside(index), folder / candidates.file_name(index))
    tables = {decoder.head: (model.model.get_output_embeddings().weight, hessian)}
    if not decoder.tied:  # a row that is looked up is multiplied by nothing, so all its columns count alike
        tables[decoder.embedding] = model.model.get_input_embeddings().weight, torch.eye(decoder.hidden).to(hessian)
    schemes = job.requirements.choices
    packed: dict[str, torch.Tensor] = {}
    with working("Rounding the embedding and the head"):
        for name, (weight, own) in tables.items():
            for scheme in (scheme for scheme in schemes if scheme.fits(*weight.shape)):
                packed |= candidates.packed({name: {scheme: round_table(weight, own, scheme)}}, {})
    save_tensors(packed, folder / candidates.file_name(None))
    del packed
    losses = estimate_losses(model, decoder, np.array(job.held_out), folder, schemes)
    if not losses.keys() - tables.keys():
        raise ArtifactError("No layer was quantized.", "Check quantize.exclude, or use quantize=none.")
    write_json(folder / candidates.LOSSES, losses)
