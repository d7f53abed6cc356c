"""Real gloo process groups on loopback. The checks themselves are in ranks.py."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from torch import nn

from observer import Observer

ROOT = Path(__file__).parents[2]


def layouts(*names):
    checks = ("same_figures", "same_training", "same_updates_under_sgd")
    return [f"{check}:{name}" for name in names for check in checks]


CHECKS = {
    2: [
        "eight_ones",
        *layouts("ddp", "tp", "fsdp1_no_shard"),
        "rank_zero_alone_when_nothing_is_sharded",
        "collectives_do_not_grow_with_the_layers",
        "trouble_on_one_rank_hangs_nobody",
        "what_cannot_be_right_is_refused",
    ],
    3: ["awkward_values", "partial_and_missing_gradients", *layouts("fsdp2", "fsdp1")],
    4: [*layouts("hsdp", "fsdp2_tp", "tp_in_each_replica", "fsdp1_hybrid"), "pipeline_stages_cover_their_own_layers"],
}


@pytest.mark.parametrize("size", CHECKS)
def test_ranks(size):
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": loopback}
    command = [sys.executable, "-m", "tests.sharding.ranks"]
    ranks = [subprocess.Popen([*command, str(rank), str(size), *CHECKS[size]], env=environment) for rank in range(size)]
    try:
        codes = [rank.wait(timeout=400) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    failures = sorted(Path().glob("*.failed"), key=lambda path: path.stat().st_mtime_ns)
    assert not failures, f"{failures[0].name}\n{failures[0].read_text()}"
    assert codes == [0] * size
    assert len(list(Path().glob("*.passed"))) == size * len(CHECKS[size])


@pytest.mark.parametrize("mark", ["ds_id", "_hp_mapping", "main_grad"])
def test_parameters_that_another_library_has_taken_over_are_refused(mark):
    observer = Observer(model := nn.Linear(2, 2))
    for parameter in model.parameters():
        setattr(parameter, mark, 0)
    for call in (observer.step, observer.log_gradient_norm, lambda: Observer(model)):
        with pytest.raises(ValueError, match=r"cannot give right numbers here: (DeepSpeed|Megatron)"):
            call()
