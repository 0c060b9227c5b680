"""The GPU's path, on a real GPU if there is one, and otherwise on the stand-in."""

import subprocess
import sys
from pathlib import Path


def test_the_device_path():
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", Path(__file__).with_name("on_device.py")]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
