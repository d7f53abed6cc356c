"""The user's rows reach the server as they would without an Observer. Real online runs log to a stand-in server."""

import multiprocessing
import random
import sys
import threading
from contextlib import ExitStack

import pytest
import torch
import wandb

from observer import Observer, load
from tests.support.online import init, serving
from tests.support.toys import G

pytestmark = pytest.mark.filterwarnings("ignore::observer.AlertWarning", "ignore:observer's values share the rows")

FRAMEWORK = "train/global_step"
CALL = "observer/gradient_norm/total_model"
WAYS = {
    "recorder": {},
    "calls": {},
    "both": {},
    "always": {"commit": "always"},
    "never": {"commit": "never"},
    "framework": {"commit": "always", "step_key": FRAMEWORK, "step_offset": 1},
}


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("wandb")) as server:
        yield server


@pytest.fixture
def server(stand_in):
    stand_in.reset()
    return stand_in


def random_script(chance, way):
    """Attempts at one run. Each is a list of training steps, given as None, and of the arguments of a `log`."""
    habit = chance.choice(["plain", "stepped", "epochs", "pieces", "mixed"])
    attempts, count, trained = [], 0, 0
    for _ in range(chance.randint(1, 3)):
        attempts.append(actions := [])
        for _ in range(chance.choice([0, 4, 8, 12])):
            steps = chance.choice([0, 1, 1, 5, 12])
            actions += [None] * steps
            trained += steps
            kind = chance.choice(["plain", "stepped", "pieces"]) if habit == "mixed" else habit
            count += steps if habit == "stepped" else chance.choice([1] if habit == "epochs" else [-2, 0, 1, 1, 2, 7])
            if kind in ("stepped", "epochs"):
                options = {"step": max(count, 0), "commit": chance.choice([None, None, True, False])}
            else:
                options = {"commit": chance.choice([None, False]) if kind == "pieces" else None}
            actions.append(options | {"on_thread": chance.random() < 0.2})
            if way == "framework" and chance.random() < 0.5:
                actions.append({"framework": trained})
        actions += [None] * chance.choice([0, 3])
    return attempts


def play(attempts, way=None):
    """Run a script, with an Observer if a way is given. Each `log` has a key of its own, so that none can hide."""
    model, number, state = G(), 0, None
    for actions in attempts:
        with init(resume="allow") as run, ExitStack() as stack:
            observer = way and stack.enter_context(Observer(model, **WAYS[way], strict=True))
            if state:
                observer.load_state_dict(state)
            for action in actions:
                if action is None:
                    model.zero_grad(), model().backward()
                    if way and way != "calls":
                        observer.step()
                    if way in ("calls", "both"):
                        observer.log_gradient_norm()
                    continue
                options, number = dict(action), number + 1
                data = {f"mine/{number}": number}
                if "framework" in options:
                    data[FRAMEWORK] = options.pop("framework")
                if options.pop("on_thread", False):
                    (thread := threading.Thread(target=run.log, args=(data,), kwargs=options)).start()
                    thread.join()
                else:
                    run.log(data, **options)
            state = observer and observer.state_dict()


def users_rows(server):
    rows = [({key: value for key, value in row.items() if key.startswith("mine/")}, row) for row in server.rows]
    return [(mine, row) for mine, row in rows if mine]


def check_script(server, seed):
    way = list(WAYS)[seed % len(WAYS)]
    attempts = random_script(random.Random(seed), way)
    play(attempts)
    alone = users_rows(server)
    server.reset()
    play(attempts, way)
    shared = users_rows(server)

    assert [mine for mine, _ in shared] == [mine for mine, _ in alone]
    logs = [action for actions in attempts for action in actions if action]
    has_taken_rows = any("observer/rows_ahead" in row for row in server.rows)
    for (mine, without), (_, row) in zip(alone, shared, strict=True):
        made_by = [logs[number - 1] for number in mine.values()]
        if not has_taken_rows:
            assert row["_step"] == without["_step"] and "user_step" not in row
        elif any("step" in options for options in made_by):
            assert row.get("user_step", row["_step"]) == without["_step"]
        if any("framework" in options for options in made_by):
            assert row[FRAMEWORK] == without[FRAMEWORK]
    assert not (has_taken_rows and way == "never")
    trained = sum(actions.count(None) for actions in attempts)
    if way in ("always", "framework"):
        assert sum("gradient_norm/total_model" in row for row in server.rows) == trained
    if way == "calls" and not any("step" in options for options in logs):
        assert [row["observer/step"] for row in server.rows if CALL in row] == list(range(trained))


@pytest.mark.parametrize("seed", [*range(6), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(6, 30))])
def test_random_scripts_keep_the_users_rows(server, seed):
    check_script(server, seed)


def epochs(first, last):
    return [action for epoch in range(first, last) for action in [None] * 20 + [{"step": epoch}]]


@pytest.mark.parametrize("way", ["recorder", "calls"])
def test_rows_by_epoch_stay_at_their_steps_after_a_plain_row_and_a_resume(server, way):
    play([[{}, *epochs(1, 6)], epochs(6, 11)], way)
    assert [(row["_step"], mine) for mine, row in users_rows(server)] == [
        (n, {f"mine/{n + 1}": n + 1}) for n in range(11)
    ]
    assert len(server.rows) == 11


def test_rows_that_follow_an_attempt_without_any_are_moved_and_carry_their_steps(server):
    play([[None] * 20, epochs(0, 3)], "recorder")
    assert [(row["_step"], row["user_step"]) for _, row in users_rows(server)] == [(20, 0), (21, 1), (22, 2)]


def test_values_that_are_too_large_for_one_row_take_several_and_cost_the_user_none(server):
    model = torch.nn.Sequential(*(torch.nn.LayerNorm(8, bias=False) for _ in range(1200)))
    for parameter in model.parameters():
        parameter.grad = torch.randn(8)
    with init() as run, Observer(model, strict=True) as observer:
        for step in range(2):
            observer.log_gradients_distribution(bins=512)
            run.log({"mine/loss": step})
    assert [mine for mine, _ in users_rows(server)] == [{"mine/loss": 0}, {"mine/loss": 1}]
    for step in range(2):
        rows = [row for row in server.rows if row.get("observer/step") == step]
        assert sum(key.startswith("observer/gradients/") for row in rows for key in row) == 1201


def test_a_thread_may_log_all_the_while(server):
    model, logged, is_done = G(), [], threading.Event()

    def log():
        while not is_done.wait(0.0005):
            run.log({"mine/count": len(logged)})
            logged.append(len(logged))

    with init() as run:
        (thread := threading.Thread(target=log)).start()
        try:
            for trial in range(20):
                with Observer(model, directory=str(trial), strict=True) as observer:
                    for _ in range(5):
                        model().backward()
                        observer.step(), observer.log_gradient_norm()
        finally:
            is_done.set()
            thread.join()
    assert [mine["mine/count"] for mine, _ in users_rows(server)] == logged != []
    for trial in range(20):
        assert (list(load(str(trial)).series("weight", "norm")), load(str(trial)).problems) == (list(range(5)), [])


@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_worker_that_is_forked_during_a_log_may_log_too(wandb_run):
    is_inside, may_leave, logged = threading.Event(), threading.Event(), multiprocessing.get_context("fork").Event()

    def slow(data, step=None, commit=None):
        if "worker" in data:
            return logged.set()
        is_inside.set()
        may_leave.wait()

    wandb_run._log = slow
    with Observer(G(), strict=True):
        (thread := threading.Thread(target=wandb.log, args=({"thread": 1},))).start()
        is_inside.wait()
        worker = multiprocessing.get_context("fork").Process(target=wandb.log, args=({"worker": 1},), daemon=True)
        worker.start()
        has_logged = logged.wait(30)
        may_leave.set()
        thread.join(), worker.kill()
    assert has_logged
