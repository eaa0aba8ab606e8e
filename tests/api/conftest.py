import os
import subprocess
import sys
from textwrap import dedent

import pytest


@pytest.fixture
def run_script(tmp_path):
    def run(*parts, **env):
        (tmp_path / "train.py").write_text("\n".join(map(dedent, parts)))
        command = [sys.executable, "-W", "error", "train.py"]
        return subprocess.run(command, cwd=tmp_path, env=os.environ | env, capture_output=True, text=True, timeout=60)

    return run
