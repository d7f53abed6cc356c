import json
import os
import re
import subprocess
import sys
import warnings
from collections import Counter
from functools import cache
from pathlib import Path
from unittest import mock

import pytest
import torch

from observer import ObserverWarning, summarize
from observer.errors import ErrorPolicy, SetupError
from observer.measure import backends
from observer.measure.backends import numba as cpu
from observer.measure.backends import portable

self_check = pytest.importorskip("observer.measure.backends.triton.self_check")
shared_memory = self_check.shared_memory
HERE = Path(__file__).parent
BY_DTYPE = ("sum_squares", "follow", "fold", "sum_ratios", "sum_powers", "scan", "scan_activation", "count_cells")
GPUS = [torch.device("cuda", index) for index in range(2)]


def python(*arguments, **settings):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"} | settings
    done = subprocess.run([sys.executable, *map(str, arguments)], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def run_suite(**settings):
    output = python("-m", "pytest", "-q", "-p", "no:cacheprovider", HERE / "triton_suite.py", **settings)
    assert int(re.search(r"(\d+) passed", output)[1]) >= 50


@pytest.mark.slow
def test_the_kernels_in_the_interpreter():
    run_suite(TRITON_INTERPRET="1")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_the_kernels_on_a_gpu():
    run_suite()


@pytest.mark.parametrize("architecture", [80, 90])
def test_the_kernels_compile(architecture, tmp_path):
    variants = json.loads(python(HERE / "triton_compile.py", architecture, TRITON_CACHE_DIR=str(tmp_path)))
    # No size of input makes a variant of its own, so the self-check has run all the code that ever runs.
    assert Counter(each["name"] for each in variants) == dict.fromkeys(BY_DTYPE, 3) | {"merge": 1}
    for variant in variants:
        ptx = variant["ptx"]
        assert variant["size"] > 0 and f".target sm_{architecture}" in ptx
        assert not re.search(r"\b(atom|red)\.\S*\.b?f(16|32|64)", ptx), "float atomics add in no fixed order"
        assert ".ftz" not in ptx, "subnormals would be flushed to zero"
        assert variant["name"] in ("merge", "fold", "sum_ratios", "sum_powers") or "ld.global.v4.b32" in ptx, (
            "tiles need 16-byte loads"
        )
        if variant["name"] == "sum_ratios":
            divisions = re.findall(r"\b(?:div|rcp)\.\S*f64", ptx)
            assert len(divisions) <= 1, "consumer cards divide slowly in float64, so only the floor is inverted"
        static = 4 * sum(map(int, re.findall(r"\.shared \.align 16 \.b32 \w+\[(\d+)\]", ptx)))
        assert static + variant["shared"] <= 47 << 10, "a launch may have 48 KiB of shared memory, less one for CUDA"
        if static:
            assert ptx.count("red.shared") == 4096 // 256, "each value of a tile must be counted by one thread"


@pytest.fixture
def gpus(monkeypatch):
    """Two GPUs as far as choosing a path goes. Gives the backend."""
    from observer.measure.backends import triton as cuda

    monkeypatch.delenv("OBSERVER_KERNELS", raising=False)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 0))
    monkeypatch.setattr(backends, "_triton", cache(backends._triton.__wrapped__))
    monkeypatch.setattr(backends, "_PROCESS", ErrorPolicy())
    return cuda


def chosen(device):
    return backends.chooser(ErrorPolicy(strict=True))(torch.device(device))


def fail(device):
    raise RuntimeError("no compiler")


def test_each_device_is_checked_once(gpus, monkeypatch):
    checked = []
    monkeypatch.setattr(self_check, "check", checked.append)
    assert [chosen(device) for device in GPUS * 2] == [gpus] * 4
    assert checked == GPUS


@pytest.mark.parametrize(
    ("setting", "on_gpu", "on_cpu"),
    [("auto", "triton", cpu), ("triton", "triton", cpu), ("numba", portable, cpu), ("portable", portable, portable)],
)
def test_the_setting(gpus, monkeypatch, setting, on_gpu, on_cpu):
    monkeypatch.setattr(self_check, "check", lambda device: None)
    monkeypatch.setenv("OBSERVER_KERNELS", setting)
    assert (chosen("cuda:0"), chosen("cpu"), chosen("mps")) == (
        gpus if on_gpu == "triton" else on_gpu,
        on_cpu,
        portable,
    )


def test_a_failed_check_warns_once_and_the_portable_path_serves(gpus, monkeypatch):
    monkeypatch.setattr(self_check, "check", fail)
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        assert [chosen(device) for device in GPUS * 2] == [portable] * 4
    assert [each.category for each in seen] == [ObserverWarning] and "no compiler" in str(seen[0].message)


@pytest.mark.parametrize("error", [torch.cuda.OutOfMemoryError("full"), RuntimeError("[CUDA]: out of memory")])
def test_a_check_that_runs_out_of_memory_is_made_again_later(gpus, monkeypatch, error):
    check = mock.Mock(side_effect=[error, None])
    monkeypatch.setattr(self_check, "check", check)
    monkeypatch.setattr(backends, "_NEXT_TRY", {})
    assert [chosen("cuda:0"), chosen("cuda:0")] == [portable, portable]
    assert check.call_count == 1
    backends._NEXT_TRY[GPUS[0]] -= backends.RETRY_SECONDS
    assert chosen("cuda:0") is gpus


def test_a_forced_path_that_fails_is_an_error(gpus, monkeypatch):
    monkeypatch.setattr(self_check, "check", fail)
    monkeypatch.setenv("OBSERVER_KERNELS", "triton")
    with pytest.raises(SetupError, match="cuda:0: no compiler"):
        chosen("cuda:0")


def test_an_older_gpu_takes_the_portable_path_unless_forced(gpus, monkeypatch):
    monkeypatch.setattr(self_check, "check", lambda device: None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    assert chosen("cuda:0") is portable
    monkeypatch.setenv("OBSERVER_KERNELS", "triton")
    assert chosen("cuda:0") is gpus


def test_the_interpreter_is_never_given_a_device_address(gpus, monkeypatch):
    monkeypatch.setattr(shared_memory, "INTERPRETED", True)
    with pytest.warns(ObserverWarning, match="interpreter reads only CPU tensors"):
        assert chosen("cuda:0") is portable


def test_forcing_triton_with_nothing_to_run_it_on_is_an_error(gpus, monkeypatch):
    monkeypatch.setattr(shared_memory, "INTERPRETED", False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setenv("OBSERVER_KERNELS", "triton")
    with pytest.raises(SetupError, match="TRITON_INTERPRET=1"):
        summarize(torch.ones(1))
