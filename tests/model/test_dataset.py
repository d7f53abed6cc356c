import json
import math
import random
import traceback
from collections import UserDict

import datasets
import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Dataset, IterableDataset, StackDataset, Subset, TensorDataset

from observer import Observer, ObserverWarning, load
from observer.model.dataset import MAX_ROWS, profile_dataset
from observer.record.profiles import without_text
from tests.support.leaks import MARKER
from tests.support.toys import G
from tests.support.wandb_log import records

TABLE = datasets.Dataset.from_dict(
    {
        "text": ["a", "bb", None, "dddd"],
        "ids": [[1, 2], [3], [], [4, None, 5]],
        "score": [1.0, math.nan, 3.0, math.inf],
        "label": [0, 0, 0, 1],
    }
).cast_column("label", datasets.ClassLabel(names=["no", "yes"]))


@pytest.fixture(autouse=True)
def no_deadline(monkeypatch):
    """Or a busy machine would cut the sample short."""
    monkeypatch.setattr("observer.model.dataset.MAX_SECONDS", math.inf)


def test_a_table():
    profile = profile_dataset(TABLE)
    text, ids, score, label = profile["columns"].values()
    assert (profile["rows"], profile["sampled"], profile["estimated"]) == (4, 4, False)
    assert (text["missing"], text["lengths"]["median"], "balance" in text) == (1, 2, False)
    assert (ids["missing"], ids["lengths"]["max"], ids["values"]["mean"]) == (1, 3, pytest.approx(3))
    assert (score["nans"], score["infs"], score["values"]["mean"], score["values"]["max"]) == (1, 1, 2, 3)
    assert label["balance"] == [0.75, 0.25]


@pytest.mark.parametrize("kind", ["torch", "numpy"])
def test_a_format_changes_no_figure(kind):
    plain, formatted = (
        profile_dataset(each.remove_columns(["ids", "text"])) for each in (TABLE, TABLE.with_format(kind))
    )
    for name, column in plain["columns"].items():
        assert column | {"type": ""} == formatted["columns"][name] | {"type": ""}


def test_it_is_recorded_once_and_reaches_wandb(wandb_run):
    with Observer(G(), dataset=datasets.DatasetDict(train=TABLE, test=TABLE.select([0])), strict=True) as observer:
        observer.step(), observer.step()
    assert {name: split["rows"] for name, split in load(observer.directory).dataset["splits"].items()} == {
        "train": 4,
        "test": 1,
    }
    updates = [item for record in records(wandb_run) for item in record.summary.update]
    assert len([item for item in updates if "dataset_profile" in (item.key, *item.nested_key)]) == 1


def test_a_large_dataset_is_sampled_with_a_seed():
    dataset = TensorDataset(torch.randn(50_000, 3) + 2, torch.arange(50_000) // 12_500)
    profile = profile_dataset(DataLoader(dataset))
    assert profile == profile_dataset(dataset)
    assert (profile["rows"], profile["sampled"], profile["estimated"]) == (50_000, MAX_ROWS, True)
    assert profile["columns"]["0"]["values"]["mean"] == pytest.approx(2, abs=0.1)
    assert profile["columns"]["0"]["shape"] == [3]
    assert profile["columns"]["1"]["balance"] == pytest.approx([0.25] * 4, abs=0.05)


def test_sampling_stops_when_the_time_is_up(monkeypatch):
    monkeypatch.setattr("observer.model.dataset.MAX_SECONDS", -1)
    profile = profile_dataset(TABLE)
    assert (profile["rows"], profile["sampled"], profile["estimated"]) == (4, 1, True)


def test_odd_rows():
    rows = [{"image": np.ones((2, 2), np.uint8)[::-1], "ragged": [[1], [2, 3]], "thing": object()}] * 2
    columns = profile_dataset(rows)["columns"]
    assert (columns["image"]["values"]["max"], columns["ragged"]["lengths"]["max"]) == (1, 2)
    assert columns["thing"] == {"type": "object", "missing": 0}
    assert profile_dataset([])["columns"] == {}


def test_a_stream_is_never_consumed():
    class Stream(IterableDataset):
        def __iter__(self):
            raise AssertionError

        def __len__(self):
            return 5

    generator = (number for number in range(3))
    streams = (Stream(), generator, TABLE.to_iterable_dataset().map(lambda row: 1 / 0, features=TABLE.features))
    assert [profile_dataset(stream)["stream"] for stream in streams] == [True] * 3
    assert list(profile_dataset(streams[2])["columns"]) == TABLE.column_names
    assert next(generator) == 0


def test_torchs_wrappers_are_read_through():
    numbers = TensorDataset(torch.arange(10))
    joined = ConcatDataset([Subset(numbers, [1, 2]), Subset(numbers, torch.tensor([7]))])
    values = profile_dataset(Subset(joined, [0, -1]))["columns"]["0"]["values"]
    assert (values["min"], values["max"]) == (1, 7)
    assert list(profile_dataset(StackDataset(text=["a"], label=range(1)))["columns"]) == ["text", "label"]
    assert profile_dataset(TABLE.select([3, 2]))["columns"]["label"]["values"]["mean"] == 0.5


ADDRESSES = [f"{MARKER}{number % 3}@example.org" for number in range(6)]
LABELLED = datasets.Dataset.from_dict({"who": ADDRESSES}).class_encode_column("who")
PRIVATE = {
    "strings": ADDRESSES,
    "an array of strings": np.array(ADDRESSES),
    "a structured array": [np.zeros(1, [(MARKER, "f4")])] * 2,
    "the names of classes": LABELLED,
    "a stream's names of classes": LABELLED.to_iterable_dataset(),
    "rows by key": dict.fromkeys(ADDRESSES, "text"),
    "splits by user": {MARKER: TABLE, "train": TABLE},
    "keys that some rows have": [{MARKER: 1, "the": 2}, {"the": 1}],
    "keys that are no names": [dict.fromkeys(ADDRESSES, 1)] * 2,
    "nested keys": datasets.Dataset.from_list([{"votes": {MARKER: 1}}] * 2),
    "a stream's nested keys": datasets.Dataset.from_list([{"votes": {MARKER: 1}}]).to_iterable_dataset(),
    "a tokenizer's output": [UserDict(text=MARKER)] * 2,
    "numbers that identify": [{"phone": 5551234567, "salary": 55512.5}] * 2,
}


@pytest.mark.parametrize("name", PRIVATE)
def test_a_profile_holds_no_text_and_no_exact_value(name):
    text = json.dumps(profile_dataset(PRIVATE[name]), allow_nan=False)
    assert MARKER not in text
    assert "55512" not in text


def test_a_rough_range_holds_every_value():
    values = profile_dataset([-1234.5, 50257.0])["columns"]["value"]["values"]
    assert (values["min"], values["max"]) == (-1240, 50300)


def test_an_old_profile_loses_its_text():
    stream = {
        "type": "IterableDataset",
        "stream": True,
        "columns": {"who": {"type": f"ClassLabel(names=['{MARKER}'])"}},
    }
    cleaned = without_text({"type": "dict", "splits": {"train": stream, MARKER: stream, "test": None}})
    assert MARKER not in str(cleaned)
    assert cleaned["splits"]["train"]["columns"] == {"who": {"type": "ClassLabel"}}


class Augmenting(Dataset):
    """Each row depends on its own generator, on the global ones, and on the number of reads so far."""

    def __init__(self):
        self.generator = torch.Generator().manual_seed(0)
        self.reads = 0

    def __len__(self):
        return 4

    def __getitem__(self, index):
        self.reads += 1
        shift = self.reads + random.random() + np.random.rand()  # noqa: NPY002
        return torch.randn(2, generator=self.generator) + torch.randn(2) + shift


class Streaming(IterableDataset):
    def __init__(self):
        self.source = Augmenting()

    def __iter__(self):
        return (self.source[index] for index in range(4))


class Lazy:
    """A row that is made when it is looked at."""

    def __init__(self, source):
        self.source = source

    def __array__(self, *_, **__):
        return self.source[0].numpy()


def transformed():
    source = Augmenting()
    return TABLE.with_transform(lambda rows: {"row": [source[0] for _ in rows["label"]]})


def subclassed():
    class Noisy(TensorDataset):
        source = Augmenting()

        def __getitem__(self, index):
            return self.source[index]

    return Noisy(torch.zeros(4))


def collate(rows):
    return torch.as_tensor(np.array(rows[0]["row"] if isinstance(rows[0], dict) else rows[0]))


STATEFUL = {
    "map-style": Augmenting,
    "iterable": Streaming,
    "wrapped": lambda: ConcatDataset([Subset(Augmenting(), range(4))]),
    "lazy rows": lambda: [Lazy(Augmenting())] * 4,
    "a transform": transformed,
    "a subclass": subclassed,
}


@pytest.mark.filterwarnings("ignore:__array__ implementation")
@pytest.mark.parametrize("name", STATEFUL)
def test_a_profile_leaves_training_as_it_is(name):
    def weights(*, profiled):
        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(0)
        model = torch.nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.001)
        loader = DataLoader(STATEFUL[name](), shuffle=name != "iterable", collate_fn=collate)
        with Observer(model, optimizer, dataset=loader if profiled else None, strict=True) as observer:
            for row in loader:
                model(row).square().sum().backward()
                observer.step()
                optimizer.step()
                optimizer.zero_grad()
        assert (load(observer.directory).dataset is not None) == profiled
        return model.weight.tolist()

    assert weights(profiled=True) == weights(profiled=False)


def test_a_dataset_with_code_is_described():
    assert profile_dataset(Augmenting()) == {"version": 2, "type": "Augmenting", "rows": 4, "sampled": 0, "columns": {}}
    assert profile_dataset(transformed()) == profile_dataset(TABLE)


def test_a_dataset_that_raises_costs_only_its_profile_and_is_not_quoted():
    class Broken(Augmenting):
        def __len__(self):
            raise KeyError(ADDRESSES[0])

    with Observer(G(), dataset=Broken()) as observer, pytest.warns(ObserverWarning, match="dataset.*KeyError") as told:
        observer.step()
    assert load(observer.directory).steps == [0]
    with pytest.raises(ValueError, match="KeyError") as raised:
        profile_dataset(Broken())
    assert MARKER not in str(told[0].message) + "".join(traceback.format_exception(raised.value))
