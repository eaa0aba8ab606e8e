import pytest

from rollwatch.processors.masking import MASK
from rollwatch.processors.settings import MOST_SETTINGS, SETTING_CHARS, gpu_count, remember


def remembered(values):
    remember(settings := {}, values)
    return settings


def test_names_are_flattened_and_a_number_has_one_spelling():
    assert remembered({"optim": {"lr": 1e-6, "epochs": 3.0}}) == {"optim.lr": "1e-06", "optim.epochs": "3"}


@pytest.mark.parametrize("name", ["hub_token", "judge.api_key", "db.password", "client_secret", "wandb.key"])
def test_a_secret_is_known_by_its_name(name):
    assert remembered({name: "hunter2"}) == {name: MASK}


def test_a_secret_is_known_by_its_shape_and_a_tokenizers_settings_are_kept():
    assert "hunter2" not in remembered({"judge": "https://me:hunter2@judge.example/v1"})["judge"]
    plain = {"max_tokens": "512", "eos_token": "</s>", "prompt_key": "prompt", "hub_token": "None"}
    assert remembered(plain) == plain


def test_settings_are_bounded():
    settings = remembered({f"name{number}": "x " * 500 for number in range(MOST_SETTINGS + 5)})
    assert (len(settings), max(map(len, settings.values()))) == (MOST_SETTINGS, SETTING_CHARS)


def test_the_gpu_count_is_the_whole_jobs():
    verl = {"trainer": {"n_gpus_per_node": 8, "nnodes": 2}, "reward_model": {"n_gpus_per_node": 1, "nnodes": 0}}
    counts = [gpu_count(remembered(values)) for values in (verl, {"world_size": 4}, {"nnodes": 2}, {"world_size": "x"})]
    assert counts == [16, 4, None, None]
