import json

import pytest

from rollwatch.daemon.formats.files.wandb_mirror import FIRST_LINE
from tests.support.logs import Watch


@pytest.mark.parametrize("odd", [True, 10**30, -(10**30)])
def test_a_damaged_count_leaves_a_state_that_can_be_saved(odd):
    lines = {"_settings": {}, "_total_steps": odd}, {"_step": odd}, {"_step": 2, "loss": 0.5, "reward": 0.25}
    watch = Watch(FIRST_LINE + "\n" + "".join(json.dumps(line) + "\n" for line in lines))
    assert watch.restart().run.signals["reward"].last == 0.25
