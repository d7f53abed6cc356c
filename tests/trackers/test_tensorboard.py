import math
import sys

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing import plugin_event_accumulator
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray
from torch import nn

from observer import Histogram, Observer, ObserverWarning
from observer.trackers.tensorboard import TensorBoardSink
from tests.support.wandb_log import charted


def scalars(directory, key):
    return {event.step: event.value for event in EventAccumulator(str(directory)).Reload().Scalars(key)}


def drawn(directory, key):
    """Each step's (left, right, count) rows, as TensorBoard's histogram page gets them."""
    reader = plugin_event_accumulator.EventAccumulator(str(directory)).Reload()
    return {event.step: make_ndarray(event.tensor_proto) for event in reader.Tensors(key)}


def test_the_recorder_writes_the_same_to_tensorboard_and_wandb(tmp_path, wandb_run):
    model = nn.Linear(20, 10, bias=False)
    optimizer, gradients = torch.optim.SGD(model.parameters(), 0.1), []
    with Observer(model, optimizer, every=2, sinks=[TensorBoardSink("board")], strict=True) as observer:
        for _ in range(4):
            optimizer.zero_grad()
            (loss := model(torch.randn(8, 20)).square().mean()).backward()
            gradients.append(model.weight.grad.double().numpy())
            observer.step(loss)
            optimizer.step()
    norms = scalars("board", "gradient_norm/total_model")
    assert norms == pytest.approx(dict(enumerate(map(np.linalg.norm, gradients))), rel=1e-6)
    assert norms == pytest.approx(dict(charted(wandb_run, "gradient_norm/total_model")), rel=1e-6)
    histograms = drawn("board", "gradient_histogram/total_model")
    assert list(histograms) == [0, 2]
    for step, rows in histograms.items():
        expected, _ = np.histogram(np.log2(np.abs(gradients[step])), [*rows[:, 0], rows[-1, 1]])
        assert rows[:, 2].tolist() == expected.tolist()
        assert rows[:, 2].sum() == 200


def test_an_exact_histogram_keeps_numpys_bins():
    model = nn.Linear(30, 10, bias=False)
    with Observer(model, sinks=[TensorBoardSink("board")], strict=True) as observer:
        observer.log_weights_distribution(bins=8, strategy="all", step=7)
    counts, edges = np.histogram(model.weight.detach().numpy(), 8)
    expected = np.stack([edges[:-1], edges[1:], counts], 1)
    np.testing.assert_array_equal(drawn("board", "observer/weights/total_model")[7], expected.astype(np.float32))


def test_empty_outer_bins_do_not_stretch_their_neighbours():
    sink = TensorBoardSink("board")
    edges = np.arange(6.0)
    sink.log({"some": Histogram(np.array([0, 2, 0, 5, 0]), edges), "none": Histogram(np.zeros(5, int), edges)}, 0)
    sink.close()
    assert drawn("board", "some")[0].tolist() == [[1, 2, 2], [2, 3, 0], [3, 4, 5]]
    assert drawn("board", "none")[0].size == 0


def test_values_are_on_disk_at_once_and_a_closed_sink_can_go_on(tmp_path):
    sink = TensorBoardSink(tmp_path / "board")
    assert not (tmp_path / "board").exists()
    sink.log({"x": math.nan}, 0)
    assert math.isnan(scalars("board", "x")[0])
    sink.close()
    sink.close()
    sink.log({"x": 1e300}, 1)
    sink.close()
    assert scalars("board", "x")[1] == math.inf


def test_a_directory_that_cannot_be_made_does_not_stop_training(tmp_path):
    (tmp_path / "file").touch()
    observer = Observer(nn.Linear(2, 2), sinks=[TensorBoardSink("file/board")])
    with pytest.warns(ObserverWarning, match="could not log to TensorBoardSink"):
        observer.log_weight_norm()
    observer.close()


def test_mistakes_name_their_fix(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    with pytest.raises(ValueError, match="is a file"):
        TensorBoardSink("file")
    with pytest.raises(ValueError, match="log_dir"):
        TensorBoardSink(object())
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    with pytest.raises(ImportError, match=r'pip install "torch-observer\[tensorboard\]"'):
        TensorBoardSink("board")
