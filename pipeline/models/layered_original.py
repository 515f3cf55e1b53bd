"""The original model, read from its folder a block at a time by transformers' own loader."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from transformers import AutoConfig
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import convert_and_load_state_dict_in_model
from transformers.modeling_utils import LoadStateDictConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from pipeline.models import loading
from pipeline.models.adapting import AdapterPart, attach_parts, merge_parts
from pipeline.models.family import describe, translation
from pipeline.models.layered import Layered, Part
from pipeline.models.published import published_format
from pipeline.models.stored import stored_config
from pipeline.sources.tensor_files import read_named, tensor_names, unwrapped

_ENDS = None  # in the place of a block's number


class LayeredOriginal(Layered):
    def __init__(
        self,
        folder: Path,
        dtype: str,
        device: str = "cpu",
        *,
        merged: Sequence[Path] = (),
        attached: Sequence[Path] = (),
        trust_remote_code: bool = False,
    ) -> None:
        """As `load_model`, and then with adapters merged into it in order, and others attached for `choose`."""
        self._folder = folder
        self._config = config = stored_config(folder)
        remote = not translation(config) and config.get("model_type") not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        if remote and not trust_remote_code:
            raise loading.no_class(config)
        known = (
            AutoConfig.from_pretrained(folder, trust_remote_code=True) if remote else loading.translated_config(config)
        )
        compute = loading.compute_type(dtype, config, known)
        empty = loading.empty_model(known, compute, trust_remote_code=remote)
        self._as_stored = dtype == "auto" and not published_format(config)
        self._settings = LoadStateDictConfig(
            device_map={"": device},
            dtype=compute,
            dtype_plan=empty._get_dtype_plan(compute),
            weight_mapping=get_model_conversion_mapping(empty),
        )
        adapters = [[AdapterPart.read(one, empty) for one in folders] for folders in (merged, attached)]
        super().__init__(empty, describe(config).layers, device, len(attached))
        self._names: dict[int | None, dict[Path, list[str]]] = defaultdict(lambda: defaultdict(list))
        for path, names in tensor_names(folder).items():
            for name in names:
                self._names[self._place(unwrapped(name))][path].append(name)
        self._merged, self._attached = ([one.split(self._place) for one in group] for group in adapters)
        self.unused: dict[int | None, list[str]] = {}  # for each part that was loaded: tensors that no module has
        self._load_weights(self.model, _ENDS)
        self._adapt(loading.settled(self.model.to(device)), _ENDS)

    def _fill(self, part: Part) -> None:
        self._load_weights(part.view, part.index)
        self._adapt(part.view.eval().requires_grad_(False), part.index)

    def _place(self, name: str) -> int | None:
        layer = self.layer_in(name)
        return layer if layer is not None and layer < self.layers else _ENDS

    def _load_weights(self, model: Any, place: int | None) -> None:
        stored = (found for path, names in self._names[place].items() for found in read_named(path, names))
        tensors = loading.translated_tensors(self._config, stored)
        # Layers past the last, which predict further tokens, are as large as any. They are not expanded.
        surplus = {name for name in tensors if place is _ENDS and self.layer_in(name) is not None}
        tensors = loading.expanded(self._config, {name: one for name, one in tensors.items() if name not in surplus})
        report = convert_and_load_state_dict_in_model(model=model, state_dict=tensors, load_config=self._settings)[0]
        if report.mismatched_keys or report.conversion_errors:
            raise loading.other_shapes(self._folder)
        model.tie_weights(missing_keys=report.missing_keys, recompute_mapping=False)
        report.unexpected_keys |= surplus
        model._adjust_missing_and_unexpected_keys(report)
        self.unused[place] = loading.unused_tensors(self._folder, model, report.missing_keys, report.unexpected_keys)
        if self._as_stored:
            loading.restore_types(model, tensors.items())

    def _adapt(self, model: Any, place: int | None) -> None:
        merge_parts(model, [parts(place) for parts in self._merged])
        attach_parts(model, [parts(place) for parts in self._attached])
