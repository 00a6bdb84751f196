"""Copies of a checkpoint in which one tensor is changed. They are edited as bytes, since numpy has no FP8."""

import json
import shutil


def with_tensor(source, folder, name, change):
    """`change` takes a tensor's `dtype`, `shape` and `data`, or {} for a new one, and returns them or None."""
    shutil.copytree(source, folder)
    saved = (source / "model.safetensors").read_bytes()
    start = 8 + int.from_bytes(saved[:8], "little")
    tensors = json.loads(saved[8:start])
    tensors.pop("__metadata__", None)
    for tensor in tensors.values():
        tensor["data"] = saved[slice(*(start + offset for offset in tensor.pop("data_offsets")))]
    if changed := change(tensors.pop(name, {})):
        tensors[name] = changed
    data = b""
    for tensor in tensors.values():
        tensor["data_offsets"] = [len(data), len(data) + len(tensor["data"])]
        data += tensor.pop("data")
    header = json.dumps(tensors).encode()
    header += b" " * (-len(header) % 8)
    (folder / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + data)
    return folder


def ending_in(data):
    return lambda tensor: tensor | {"data": tensor["data"][: -len(data)] + data}
