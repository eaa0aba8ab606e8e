import json

import pytest


@pytest.fixture
def log(tmp_path):
    return tmp_path / "train.log"


@pytest.fixture
def start(start_daemon, tmp_path, log):
    """A daemon with these jobs, working in the test's folder."""

    def start(*jobs, config="", **options):
        text = "".join(
            "[[job]]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in job.items()) for job in jobs
        )
        (tmp_path / "rollwatch.toml").write_text(config + "\n" + text)
        return start_daemon(log, "--config", tmp_path / "rollwatch.toml", cwd=tmp_path, **options)

    return start
