"Runs the cases for the simulated device, which needs a process of its own."
import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize('file_name', ['on_simulator.py', 'graph_cases.py'])
def test_cases_pass_on_simulated_device(file_name):
    cases = Path(__file__).with_name(file_name)
    process = subprocess.run([sys.executable, '-m', 'pytest', '-q', '--tb=short', cases],
                             capture_output=True, text=True, env=os.environ | {'TEST_DEVICE': 'sim'})
    assert process.returncode == 0, process.stdout[-8000:]
