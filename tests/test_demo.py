import re
from pathlib import Path

from click.testing import CliRunner

from observer import load
from observer.cli import main


def demo(*arguments):
    return CliRunner().invoke(main, ["demo", *arguments], env={"COLUMNS": "100"}, catch_exceptions=False)


def test_the_demo_finds_its_mistake():
    result = demo("--steps", "45")
    assert result.exit_code == 0
    layer = re.search(r"gave (\S+) 300 times", result.output)[1]
    assert "Findings in the healthy run: none" in result.output
    assert re.search(rf"Findings in the faulty run: \d+\n  step 3\d, {layer}:", result.output)
    healthy = load(re.search("The healthy run: (.*)", result.output)[1])
    assert healthy.scalar("loss")[44] < 0.7 * healthy.scalar("loss")[0]
    assert all(group in result.output for group in healthy.groups)
    assert layer in Path("observer-demo/report.html").read_text(encoding="utf-8")


def test_the_demo_fine_tunes_a_pretrained_model():
    result = demo("--model", "distilbert/distilgpt2", "--steps", "2")
    assert result.exit_code == 0
    run = load(re.search("The healthy run: (.*)", result.output)[1])
    assert "transformer.h.5.mlp.c_proj" in run.groups
    assert run.scalar("loss")[0] < 7  # untrained, it would be 10.8


def test_a_model_that_cannot_be_loaded_is_one_line():
    result = demo("--model", "./no/such/folder")
    assert result.exit_code != 0
    assert "Cannot load" in result.output and "Traceback" not in result.output
