"""Runs code in a Python process of its own."""

import os
import subprocess
import sys


def run_python(code, *, timeout=None, **environment):
    """The finished process, which must have succeeded."""
    command = [sys.executable, "-c", code]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=timeout)
    assert done.returncode == 0, done.stderr
    return done
