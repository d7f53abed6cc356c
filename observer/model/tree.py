"""A model's module tree as its author wrote it: without wrappers, and with parametrisations folded in."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from operator import attrgetter, getitem, is_, itemgetter

import torch
from torch import nn
from torch.nn.utils import parametrize

from observer import compat

# Where each wrapper type is defined, and the child that it wraps. A type that was never imported is not in use.
COMPILED = ("torch._dynamo.eval_frame", "OptimizedModule")
FSDP1 = ("torch.distributed.fsdp.fully_sharded_data_parallel", "FullyShardedDataParallel")
DEEPSPEED = ("deepspeed.runtime.engine", "DeepSpeedEngine")
_WRAPPERS = {
    DEEPSPEED: "module",
    COMPILED: "_orig_mod",
    FSDP1: "_fsdp_wrapped_module",
    ("torch.nn.parallel.distributed", "DistributedDataParallel"): "module",
    ("torch.nn.parallel.data_parallel", "DataParallel"): "module",
    ("torch.distributed.algorithms._checkpoint.checkpoint_wrapper", "ActivationWrapper"): "_checkpoint_wrapped_module",
}
_TRACED = ("torch.export.unflatten", "InterpreterModule")  # as in the stages that a pipeline's tracer makes
FSDP2 = ("torch.distributed.fsdp", "FSDPModule")
_MODULES = itemgetter("_modules")
_PARAMETERS = itemgetter("_parameters")
_IS_TRAINABLE = attrgetter("requires_grad")


def is_a(value: object, where: tuple[str, str]) -> bool:
    """`isinstance` for a type given by its module and name, without importing it."""
    return isinstance(value, getattr(sys.modules.get(where[0]), where[1], ()))


def join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


@dataclass(frozen=True, eq=False)
class Node:
    """One module at one path."""

    path: str
    module: nn.Module
    # Its own tensors by attribute. A parametrised attribute has all the parameters behind it.
    own: dict[str, list[nn.Parameter]]
    children: tuple[Node, ...]
    compiled: bool  # it runs inside a region of torch.compile

    @cached_property
    def kind(self) -> str:
        """The name of its class, before FSDP, a parametrisation or a tracer renamed it."""
        if is_a(self.module, _TRACED) and (traced := compat.traced_class(self.module, self.path)):
            return traced
        made = type(self.module)
        if parametrize.is_parametrized(self.module):
            made = made.__bases__[0]
        if is_a(self.module, FSDP2) and len(made.__bases__) == 2:
            made = made.__bases__[1]
        return (
            getattr(self.module, "original_name", made.__name__)
            if isinstance(self.module, torch.jit.ScriptModule)
            else made.__name__
        )

    def walk(self) -> Iterator[Node]:
        return chain((self,), self._descendants)

    @cached_property
    def _descendants(self) -> tuple[Node, ...]:
        return tuple(chain.from_iterable(child.walk() for child in self.children))

    def parameters(self) -> Iterator[nn.Parameter]:
        """Its parameters and its children's; a tied one may come twice."""
        return (parameter for node in self.walk() for held in node.own.values() for parameter in held)


def shards_of_gathered(modules: list[nn.Module]) -> dict[int, nn.Parameter]:
    """FSDP2 may leave a gathered stand-in in a parameter's place, as after evaluation. The shard has the gradient."""
    groups = (group for module in modules if is_a(module, FSDP2) for group in compat.fsdp2_param_groups(module))
    pairs = (pair for group in groups for pair in group.fsdp_params if hasattr(pair, "_unsharded_param"))
    return {id(pair._unsharded_param): pair.sharded_param for pair in pairs}


def _build(
    module: nn.Module, path: str, compiled: bool, above: frozenset[int], shards: dict[int, nn.Parameter]
) -> Node:
    compiled = compiled or is_a(module, COMPILED) or getattr(module, "_compiled_call_impl", None) is not None
    for where, child in _WRAPPERS.items():
        if is_a(module, where):
            return _build(getattr(module, child), path, compiled, above, shards)
    own = {
        name: [shards.get(id(parameter), parameter)]
        for name, parameter in module._parameters.items()
        if parameter is not None
    }
    below = {name: child for name, child in module._modules.items() if child is not None}
    if parametrize.is_parametrized(module):
        own |= {
            name: list(originals.parameters()) for name, originals in below.pop("parametrizations").named_children()
        }
    above |= {id(module)}
    children = (
        _build(child, join(path, name), compiled, above, shards)
        for name, child in below.items()
        if id(child) not in above
    )
    return Node(path, module, own, tuple(children), compiled)


class Tree:
    """The tree of a model at one moment."""

    def __init__(self, model: nn.Module, stand_ins: dict[int, nn.Parameter] | None = None) -> None:
        """`stand_ins` take the places of the parameters with those ids."""
        self.model = model
        modules = list(model.modules())
        self.root = _build(model, "", False, frozenset(), shards_of_gathered(modules) | (stand_ins or {}))
        self._attributes = list(map(vars, modules))
        self._parameters = list(model.parameters())
        self._trainable = list(map(_IS_TRAINABLE, self._parameters))
        # A scripted module's tables are no dicts, and its children never change.
        self._children = [
            dict(table) if isinstance(table, dict) else table for table in map(_MODULES, self._attributes)
        ]
        tables = list(map(_PARAMETERS, self._attributes))
        self._counts = list(map(len, tables))
        self._owners = [owner for owner, count in enumerate(self._counts) for _ in range(count)]
        self._names = [name for table in tables for name, _ in table.items()]
        self._members = [member for table in tables for _, member in table.items()]

    def is_current(self) -> bool:
        """Whether no module or parameter was added, removed, replaced, frozen or unfrozen since.

        This runs in every step, so it has no Python loop. Parameters go by identity, since `==` compares their values.
        """
        tables = list(map(_PARAMETERS, self._attributes))
        if list(map(len, tables)) != self._counts or list(map(_MODULES, self._attributes)) != self._children:
            return False
        members = map(getitem, map(tables.__getitem__, self._owners), self._names)
        try:
            return (
                all(map(is_, members, self._members)) and list(map(_IS_TRAINABLE, self._parameters)) == self._trainable
            )
        except KeyError:
            return False
