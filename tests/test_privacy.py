"""No text of the data and no credential of a config is in anything that we write, print or send."""

import json
import shutil
from pathlib import Path

import datasets
import pytest
import torch
import wandb

from observer import Observer, RunError, load
from observer.credentials import MASK
from observer.record import storage
from tests.cli.running import fails, observer, strict_json
from tests.release.stored import SAMPLES
from tests.support import online
from tests.support.leaks import MARKER, files_with, unpacked
from tests.support.toys import mlp, train
from tests.support.wandb_log import finish

OLD_RECORD = SAMPLES / "d993a2f" / "private" / "record"
ADDRESSES = [f"{MARKER}{number % 20}@example.org" for number in range(24)]


def config(rate):
    """Each run has credentials of its own, so a sweep would list them among the settings that vary."""
    return {
        "lr": rate,
        "hf_token": f"{MARKER}{rate}",
        "logger": {"api_key": f"{MARKER}{rate}"},
        "data": f"https://me:{MARKER}{rate}@example.org/rows",
        "argv": ["train.py", "--token", f"{MARKER}{rate}"],
        "max_tokens": 512,
        "pad_token": "<pad>",
    }


def table():
    rows = datasets.Dataset.from_dict({"author": ADDRESSES, "label": [0, 1] * 12})
    return rows.cast_column("label", datasets.ClassLabel(names=[f"{MARKER}a", f"{MARKER}b"]))


def record(**options):
    model = mlp(3, 4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with Observer(model, optimizer, every=2, strict=True, **options) as observing:
        train(observing, model, optimizer, 3)
    return observing.directory


def assert_no_command_shows_it(first, second):
    """Two runs with different `lr` go through each command, whose files are left in the folder "shown"."""
    Path("shown").mkdir()
    first, second = str(first), str(second)
    commands = [
        ("show", first, "-o", "shown/show.html"),
        ("compare", first, second, "-o", "shown/compare.html"),
        ("sweep", first, second, "--by", "lr", "-o", "shown/sweep.html"),
        ("export", first, "-o", "shown/figures.parquet"),
        ("export", first),
        ("show", first, "--json"),
        ("compare", first, second, "--json"),
        ("sweep", first, second, "--by", "lr", "--json"),
        ("diagnose", first, second, "--json"),
    ]
    for command in commands:
        result = observer(*command)
        assert MARKER not in result.stdout + result.stderr, command
    assert MARKER not in fails("sweep", first, second, "--by", "absent") + load(first)._repr_html_()
    assert files_with("shown") == []


@pytest.fixture
def server(tmp_path_factory):
    with online.serving(tmp_path_factory.mktemp("online")) as serving:
        yield serving


@pytest.fixture
def received(server, monkeypatch):
    """The body of each request that the stand-in for W&B gets."""
    bodies = []
    read = online._Handler._body

    def keep(handler):
        body = read(handler)
        bodies.append(body)
        return body

    monkeypatch.setattr(online._Handler, "_body", keep)
    return bodies


def test_the_search_sees_into_compressed_batches():
    record(directory="record")
    data = b"".join(path.read_bytes() for path in Path("record").iterdir())
    assert unpacked(data).count(b"total_model") > data.count(b"total_model")
    assert files_with(OLD_RECORD)


def test_a_record_and_its_commands():
    runs = [record(directory=f"run{rate}", dataset=table(), config=config(rate), report=True) for rate in (0.1, 0.2)]
    assert_no_command_shows_it(*runs)
    assert files_with(".") == []
    assert "max_tokens=512, pad_token=<pad>" in observer("show", "run0.1").stdout


def test_the_config_of_the_wandb_run_is_masked_in_the_record(wandb_run):
    wandb_run.config.update(config(0.1))
    directory = record()
    assert load(directory).config["hf_token"] == MASK
    assert files_with(directory) == []


def test_a_record_of_an_earlier_release():
    shutil.copytree(OLD_RECORD, "old")
    assert_no_command_shows_it("old", record(directory="new", config=config(0.1)))
    run = load("old")
    assert run.config == {"lr": 2e-3, "max_tokens": 77, "hf_token": MASK, "data": f"https://{MASK}@example.org/rows"}
    assert run.dataset["columns"]["author"]["balance"] == pytest.approx([1 / 3] * 3)
    assert "77007" not in json.dumps(run.dataset)


def test_resuming_a_record_of_an_earlier_release_takes_none_of_its_secrets_along(wandb_run):
    shutil.copytree(OLD_RECORD, "old")
    old, header = load("old"), storage.header_of(storage.segments(Path("old"))[-1])
    with Observer(torch.nn.Linear(1, 1), strict=True) as resumed:
        state = resumed.state_dict() | {"next_step": old.steps[-1] + 1, "last_step": old.steps[-1]}
        identity = {"id": header["id"], "directory": str(Path("old").resolve()), "lineage": header["lineage"]}
        resumed.load_state_dict(state | {"record": identity})
        resumed.step()
    run = load(resumed.directory)
    assert files_with("old") != [] == files_with(wandb_run.dir)
    assert (run.steps[:-1], run.config, run.dataset, run.problems) == (old.steps, old.config, old.dataset, [])


@pytest.mark.parametrize("command", [["compare"], ["sweep", "--by", "lr"]], ids=["compare", "sweep"])
def test_what_a_command_logs_to_wandb(command):
    shutil.copytree(OLD_RECORD, "old")
    record(directory="new", config=config(0.1))
    folder = strict_json(*command, "old", "new", "--wandb")["wandb"]["folder"]
    assert files_with(folder, "<!DOCTYPE html>")
    assert files_with(folder) == []


def wandb_file(rate):
    settings = wandb.Settings(console="off", x_disable_stats=True, x_disable_meta=True)
    run = wandb.init(dir=Path.cwd(), mode="offline", config=config(rate), settings=settings)
    for _ in range(3):
        run.log({"loss": 1.0, "grad_norm": rate})
    return finish(run)


def trainer_state(rate):
    history = [{"step": step, "loss": 1.0, "grad_norm": rate} for step in (1, 2, 3)]
    path = Path(f"state{rate}.json")
    path.write_text(json.dumps({"log_history": history, "trial_params": config(rate)}))
    return path


def event_files(rate):
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(f"events{rate}") as writer:
        writer.add_text("args", json.dumps(config(rate) | {"logging_steps": 1}))
        for step in (1, 2, 3):
            writer.add_scalar("train/loss", 1.0, step)
            writer.add_scalar("train/grad_norm", rate, step)
    return f"events{rate}"


@pytest.mark.parametrize("write", [wandb_file, trainer_state, event_files])
def test_the_logs_of_other_tools(write):
    first, second = write(0.1), write(0.2)
    assert files_with(".")
    assert load(first).config["logger"] == {"api_key": MASK}
    assert_no_command_shows_it(first, second)


def test_a_url_in_an_error():
    with pytest.raises(RunError, match="not the URL of a W&B run") as raised:
        load(f"https://me:{MARKER}@example.org/?apiKey={MARKER}")
    assert MARKER not in str(raised.value) + fails("show", f"s3://me:{MARKER}@example.org/a/b/c/d")


def test_the_callbacks(wandb_run):
    from observer.integrations import lightning, transformers
    from tests.integrations import by_hand, lightning_parts, transformers_parts

    rows = [row | {"author": address} for row, address in zip(by_hand.rows(), ADDRESSES, strict=True)]

    def collate(batch):
        return torch.utils.data.default_collate([{key: row[key] for key in row if key != "author"} for row in batch])

    for options in ({}, {"dataset": rows, "config": config(0.1)}):
        loader = torch.utils.data.DataLoader(rows, batch_size=12, collate_fn=collate)
        lightning_parts.trainer(lightning.ObserverCallback(**options)).fit(lightning_parts.Automatic(), loader)
        transformers_parts.trainer(transformers.ObserverCallback(**options), data=rows, max_steps=2).train()
    finish(wandb_run)
    assert files_with(".", "author")
    assert files_with(".") == []


def test_what_a_training_sends_to_wandb(received):
    ids = torch.tensor(list(MARKER.encode()), dtype=torch.uint8)
    model = mlp(3, 4, 1)
    model(torch.full((1, 3), torch.nan)).sum().backward()
    with (
        online.init(),
        pytest.warns(UserWarning, match="finite"),
        Observer(model, dataset=table(), config=config(0.1), report=True) as observing,
    ):
        observing.step(float("nan"), batch={"ids": ids})
    sent = b"".join(map(unpacked, received))
    assert all(part in sent for part in (b"dataset_profile", b"max_tokens", b"<!DOCTYPE html>"))
    assert MARKER.encode() not in sent
    # The kept batch is the one copy of the data. It lies outside the run's folder, which `wandb sync` would send.
    assert [(path.parts[0], path.suffix) for path in files_with(".")] == [("observer-batches", ".safetensors")]


def test_a_config_that_is_fetched_from_wandb(server):
    server.config = {key: {"value": value} for key, value in config(0.1).items()}
    server.rows = [{"_step": step, "loss": 1.0} for step in range(3)]
    shown = observer("show", online.PATH, "--json").stdout
    assert json.loads(shown)["config"]["hf_token"] == MASK
    assert MARKER not in shown
