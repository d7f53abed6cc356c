"""Lightning's DDP and FSDP2, and the Trainer's DDP, on two gloo ranks, against one process with the whole batch."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from observer import load
from tests.integrations import by_hand, transformers_parts
from tests.integrations.by_hand import TOTAL
from tests.support.versions import RUNS_FSDP2


def run_two_ranks(folder):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    shared = os.environ | {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "WORLD_SIZE": "2",
        "LOCAL_WORLD_SIZE": "2",
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": str(Path(__file__).parents[2]),
    }
    command, ranks = [sys.executable, "-m", "tests.integrations.two_ranks"], []
    try:
        for rank in "01":
            with (folder / f"rank-{rank}.log").open("w") as log:
                environment = shared | {"RANK": rank, "LOCAL_RANK": rank}
                ranks.append(subprocess.Popen(command, env=environment, stdout=log, stderr=log))
        for rank, process in enumerate(ranks):
            assert process.wait(240) == 0, (folder / f"rank-{rank}.log").read_text()
    finally:
        for process in ranks:
            process.kill()
    return [json.loads((folder / f"rank-{rank}.json").read_text()) for rank in "01"]


def assert_same(run, seen, **options):
    """Under DDP the record has rank 0's own loss, and says so."""
    if "loss_of_rank0" in run.scalars:
        assert list(run.scalar("loss")) == list(seen.pop("loss"))
    by_hand.assert_same(run, seen, **options)


def test_two_ranks_record_what_one_process_does(tmp_path):
    found, other = run_two_ranks(tmp_path)
    assert found == other
    for name, accumulate in [("automatic", 2), ("manual", 1)] + [("sharded", 1)] * RUNS_FSDP2:
        _, seen = by_hand.train(by_hand.sgd, accumulate=accumulate, clip=0.5)
        assert_same(load(name), seen, prefix="net.")
        assert found[name] == pytest.approx(np.mean(list(seen["gradient", TOTAL].values())), rel=1e-6)
    _, seen = by_hand.train(transformers_parts.adamw, epochs=2, accumulate=2, clip=0.5)
    assert_same(run := load("trainer"), seen)
    assert list(run.series("gradient", "norm").values()) == pytest.approx(found["trainer"], rel=1e-6)
    assert not (tmp_path / "observer-runs").exists()
