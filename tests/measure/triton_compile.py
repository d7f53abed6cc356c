"""Compiles the kernels for a GPU that need not be there, from the very calls that the CUDA path makes.

`python triton_compile.py 80` prints each variant's name, PTX, machine code size and dynamic shared memory as JSON.
"""

import json
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from observer.measure.backends import triton as cuda
from observer.measure.backends.triton import counting_kernels, norm_kernels, tables
from observer.measure.batch import DTYPES, Picks, as_batch
from observer.measure.readings import Moments
from observer.measure.transfer import Transfer

compiled = {}


class CompileOnly:
    def __init__(self, kernel):
        self.kernel = kernel

    def __getitem__(self, grid):
        def compile_for(*arguments, **options):
            variant = self.kernel.warmup(*arguments, grid=grid, **options)
            compiled[variant.hash] = {
                "name": variant.name,
                "ptx": variant.asm["ptx"],
                "size": len(variant.asm["cubin"]),
                "shared": variant.metadata.shared,
            }

        return compile_for


def launch_all(count):
    tensors, transfer = [torch.zeros(count, count, dtype=dtype) for dtype in DTYPES for _ in range(count)], Transfer()
    cuda.norms(tensors, transfer)
    cuda.summaries(tensors, transfer)
    cuda.fold(tensors, count)
    cuda.cells(tensors, [[0]] * len(tensors), np.arange(float(count))[None], transfer)
    cuda.adam_norms(Moments(tensors, tensors, *([value] * len(tensors) for value in (0.9, count, 0.1))), transfer)
    picks = Picks(*np.zeros((4, len(tensors)), np.int64), [])
    cuda.follow(as_batch(tensors), picks, transfer, whole=count == 1, subtract=count != 1)
    counted = cuda.Tables(torch.device("cpu"), 3, transfer)
    for index, tensor in enumerate(tensors[::count]):
        counted.add(index, as_batch([tensor]), index, index % 2, positive=count == 1)
        cuda.power_sums(as_batch([tensor]), index % 2, torch.zeros(count))
    counted.pack()


if __name__ == "__main__":
    target = GPUTarget("cuda", int(sys.argv[1]), 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda _: 0)
    )
    cuda.launching_on = tables.launching_on = lambda device: nullcontext()
    for module in (norm_kernels, counting_kernels):
        for name, kernel in list(vars(module).items()):
            if isinstance(kernel, triton.JITFunction) and kernel.__module__ == module.__name__ and name[0] != "_":
                setattr(module, name, CompileOnly(kernel))
    for count in (1, 16, 131):  # Triton would specialise on 1 and on multiples of 16
        launch_all(count)
    print(json.dumps(list(compiled.values())))
