"""How much memory an operation is about to take. It errs low, since a result is also counted once it exists."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

import torch

_PRODUCTS = ("mm", "bmm", "addmm", "baddbmm")
_COPIES = ("clone", "_to_copy", "_softmax", "_safe_softmax", "_log_softmax")
_COPIES_OF_SCORES = 4  # Eager flex_attention holds the scores, their mask, the masked scores and the weights.


def result_bytes(operator: Any, arguments: dict[str, Any], tensors: Sequence[torch.Tensor]) -> int:
    """The size of the result, for the operations whose result can be far larger than the memory of their inputs."""
    dtypes = [tensor.dtype for tensor in tensors] or [torch.get_default_dtype()]
    dtype = arguments.get("dtype") or max(dtypes, key=lambda dtype: (dtype.is_floating_point, dtype.itemsize))
    return _result_values(operator, arguments, tensors) * dtype.itemsize


def _result_values(operator: Any, arguments: dict[str, Any], tensors: Sequence[torch.Tensor]) -> int:
    name = operator.overloadpacket.__name__
    if operator.namespace != "aten":
        return 0
    if name in _PRODUCTS:
        return math.prod(tensors[-2].shape[:-1]) * tensors[-1].shape[-1]
    if name == "_cdist_forward":
        return math.prod(tensors[0].shape[:-1]) * tensors[1].shape[-2]
    if name == "embedding":
        return tensors[1].numel() * tensors[0].shape[-1]
    if name == "repeat":
        return tensors[0].numel() * int(math.prod(arguments["repeats"]))
    if name in _COPIES or torch.Tag.pointwise in operator.tags:
        axes = zip_longest(*(reversed(tensor.shape) for tensor in tensors), fillvalue=1)
        return math.prod(map(max, axes))
    is_factory = "size" in arguments and (not tensors or name.startswith("new_"))
    return math.prod(arguments["size"]) if is_factory else 0


def flex_attention_bytes(query: torch.Tensor, key: torch.Tensor) -> int:
    """What flex_attention takes when it is not compiled: every score at once, in float32."""
    return _COPIES_OF_SCORES * math.prod(query.shape[:-1]) * key.shape[-2] * 4
