import importlib
import subprocess
import sys

import pytest


def test_the_package_loads_no_framework():
    script = (
        "import sys, observer, observer.integrations, observer.trackers.tensorboard; observer.Observer;"
        "print(sorted({'lightning', 'transformers', 'accelerate', 'peft', 'tensorboard'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout == "[]\n"


@pytest.mark.parametrize(
    ("extra", "missing"),
    [("lightning", "lightning.pytorch"), ("transformers", "transformers"), ("transformers", "accelerate")],
)
def test_a_missing_extra_names_the_install_command(monkeypatch, extra, missing):
    monkeypatch.delitem(sys.modules, f"observer.integrations.{extra}", raising=False)
    monkeypatch.setitem(sys.modules, missing, None)
    with pytest.raises(ImportError, match=rf'pip install "torch-observer\[{extra}\]"'):
        importlib.import_module(f"observer.integrations.{extra}")
