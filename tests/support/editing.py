"""Changes to saved models and adapters, of the kinds that training tools make."""

import json

from safetensors.torch import load_file, save_file


def edit_json(path, drop=(), **changes):
    fields = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in fields.items() if key not in drop}))


def edit_tensors(path, change):
    """`change` takes the tensors by name, and returns those to save."""
    tensors = change({name: tensor.clone() for name, tensor in load_file(path).items()})
    save_file(tensors, path, metadata={"format": "pt"})


def rename_tensors(path, rename):
    edit_tensors(path, lambda tensors: {rename(name): tensor for name, tensor in tensors.items()})
