"""Watching what reaches torch's dispatcher and the host."""

from contextlib import contextmanager
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from observer.measure import transfer


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names, self.largest_allocation = set(), 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.names.add(function.overloadpacket.__name__)
        if not any(returned.alias_info for returned in function._schema.returns):
            sizes = [each.numel() for each in tree_leaves(result) if isinstance(each, torch.Tensor)]
            self.largest_allocation = max([self.largest_allocation, *sizes])
        return result


@contextmanager
def count_transfers():
    """A list with an entry for each copy to the host."""
    with mock.patch.object(transfer._Parcel, "send", autospec=True, side_effect=transfer._Parcel.send) as send:
        yield send.call_args_list
