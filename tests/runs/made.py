"""Runs to read: records of given values, real offline W&B runs, and `.wandb` files framed here."""

import json
import struct
import zlib
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch

from observer import load, summarize
from observer.record.data import TOTAL, Block, Figures, StepRecord
from observer.record.writer import RecordWriter
from tests.support.wandb_log import finish

BLOCK = 32768
HEADER = b":W&B\xe1\xbe\x00"


def summary_of(values):
    return summarize(torch.as_tensor(np.asarray(values)))


def record(directory, snapshots=None, norms=None, *, name="", scalars=None, close=True):
    """A record of `snapshots[step][group]`, raw gradients, and of `norms[step][signal][group]`."""
    snapshots, norms = snapshots or {}, norms or {}
    writer = RecordWriter(Path(directory), "id", name=name)
    for step in sorted({*snapshots, *norms}):
        summaries = {group: summary_of(values) for group, values in snapshots.get(step, {}).items()}
        by_signal = {"gradient": {group: each.norm for group, each in summaries.items()}} | norms.get(step, {})
        figures = {(signal, "norm"): Figures.of(own) for signal, own in by_signal.items()}
        groups = dict.fromkeys(group for own in by_signal.values() for group in own if group != TOTAL)
        blocks = tuple(Block(group, group, "Linear", 1, "float32") for group in groups)
        writer.write(StepRecord(step, scalars or {}, figures, {"gradient": summaries} if summaries else {}, blocks))
    writer.close() if close else writer.flush()
    return load(directory)


def normal(seed=0, size=2000):
    return np.random.default_rng(seed).standard_normal(size).astype(np.float32)


@contextmanager
def offline_run(directory, *, settings=None, **options):
    import wandb

    quiet = wandb.Settings(console="off", x_disable_stats=True, x_disable_meta=True, **settings or {})
    Path(directory).mkdir(parents=True, exist_ok=True)
    with wandb.init(dir=Path(directory).resolve(), settings=quiet, **options) as run:
        yield run
        finish(run)


def file_of(run):
    return next(Path(run.dir).parent.glob("*.wandb"))


def framed(payloads):
    """The bytes of a `.wandb` file, and the span of each payload in them."""
    data, spans = bytearray(HEADER), []
    for payload in payloads:
        start = None
        while start is None or payload:
            if (room := BLOCK - len(data) % BLOCK) < 7:
                data += bytes(room)
                continue
            part, payload = payload[: room - 7], payload[room - 7 :]
            kind = (2 if payload else 1) if start is None else (3 if payload else 4)
            start = len(data) if start is None else start
            data += struct.pack("<IHB", zlib.crc32(bytes([kind]) + part), len(part), kind) + part
        spans.append((start, len(data)))
    return bytes(data), spans


def history_payload(row):
    from wandb.proto.wandb_internal_pb2 import Record

    message = Record()
    for key, value in row.items():
        for path, leaf in (
            [([key, name], each) for name, each in value.items()] if isinstance(value, dict) else [([key], value)]
        ):
            message.history.item.add(nested_key=path, value_json=json.dumps(leaf))
    return message.SerializeToString()


def wandb_file(path, rows):
    Path(path).write_bytes(framed(history_payload({"_step": step} | row) for step, row in enumerate(rows))[0])
    return Path(path)


def histogram(values, bins=64):
    counts, edges = np.histogram(values, bins)
    return {"_type": "histogram", "values": counts.tolist(), "bins": edges.tolist()}
