import pytest
import torch
from accelerate import Accelerator

from observer import Observer, load
from tests.integrations import by_hand


def prepared(make, scaled=False):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    if scaled:
        by_hand.turn_on_float16(accelerator)
    model = by_hand.Net()
    optimizer = make(model.parameters())
    scheduler = torch.optim.lr_scheduler.ConstantLR(optimizer, 1)
    return accelerator, *accelerator.prepare(model, optimizer, scheduler, by_hand.loader())


def loop(accelerator, model, optimizer, scheduler, loader, record, clip):
    for _ in range(4):
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(loss := model(**batch)["loss"])
                if accelerator.sync_gradients:
                    record(loss)
                    if clip:
                        accelerator.clip_grad_norm_(model.parameters(), clip)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()


@pytest.mark.parametrize("make", [by_hand.adamw, by_hand.fused])
@pytest.mark.parametrize("clip", [None, 0.5])
@pytest.mark.parametrize("scaled", [False, True])
def test_prepared_objects_are_taken_as_they_are(make, clip, scaled):
    scaler = by_hand.overflowing_scaler() if scaled else None
    reference, seen = by_hand.train(make, epochs=4, accumulate=2, clip=clip, scaler=scaler)
    accelerator, *parts = prepared(make, scaled)
    with Observer(*parts, every=3, strict=True) as observer:
        loop(accelerator, *parts, observer.step, clip)
    run = load(observer.directory)
    by_hand.assert_same(run, seen)
    assert all(map(torch.equal, parts[0].parameters(), reference.parameters()))
    assert ("loss_scale" in run.scalars) == scaled == any(seen["skipped"].values())


def test_the_scheduler_alone_leads_to_the_optimizer_and_the_scaler():
    _, seen = by_hand.train(by_hand.adamw, epochs=4, accumulate=2, scaler=by_hand.overflowing_scaler())
    accelerator, *parts = prepared(by_hand.adamw, scaled=True)
    with Observer(parts[0], scheduler=parts[2], strict=True) as observer:
        loop(accelerator, *parts, observer.step, None)
    by_hand.assert_same(load(observer.directory), seen)


def test_watch_records_only_the_real_steps():
    _, seen = by_hand.train(by_hand.adamw, epochs=4, accumulate=2)
    accelerator, *parts = prepared(by_hand.adamw)
    with Observer(*parts, strict=True).watch() as observer:
        loop(accelerator, *parts, lambda loss: None, None)
    found = load(observer.directory).series("gradient", "norm")
    assert found == pytest.approx(seen["gradient", by_hand.TOTAL], rel=1e-6)


def test_a_step_call_on_every_micro_batch_records_only_the_whole_gradient():
    _, seen = by_hand.train(by_hand.adamw, accumulate=2)
    accelerator, model, optimizer, _, loader = prepared(by_hand.adamw)
    with Observer(model, optimizer, strict=True) as observer:
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(loss := model(**batch)["loss"])
                observer.step(loss)
                optimizer.step()
                optimizer.zero_grad()
    by_hand.assert_same(load(observer.directory), seen)


def test_accelerates_checkpoints_can_hold_the_observer():
    _, seen = by_hand.train(by_hand.adamw, epochs=8, accumulate=2)
    for resumes in (False, True):
        accelerator, *parts = prepared(by_hand.adamw)
        with Observer(*parts, directory="record", strict=True) as observer:
            accelerator.register_for_checkpointing(observer)
            if resumes:
                accelerator.load_state("checkpoint")
            loop(accelerator, *parts, observer.step, None)
            accelerator.save_state("checkpoint")
    by_hand.assert_same(load("record"), seen)
