from pprint import pformat

from tests.support.logs import Watch, trl, verl

CONFIG = {
    "actor_rollout_ref": {
        "actor": {"betas": [0.9, 0.999], "extra": {}, "optim": {"lr": 1e-06, "style": "constant"}},
        "model": {"path": "Qwen/Qwen2.5-0.5B", "targets": ["query_projection", "key_projection", "value_projection"]},
    },
    "trainer": {"nnodes": 1, "resume_from_path": None},
}
FLAT = {
    "actor_rollout_ref.actor.betas": "[0.9, 0.999]",
    "actor_rollout_ref.actor.optim.lr": "1e-06",
    "actor_rollout_ref.actor.optim.style": "constant",
    "actor_rollout_ref.model.path": "Qwen/Qwen2.5-0.5B",
    "actor_rollout_ref.model.targets": "['query_projection', 'key_projection', 'value_projection']",
    "trainer.nnodes": "1",
    "trainer.resume_from_path": "None",
}


def settings_and_records(text):
    state = Watch(text).end().pipeline.state.run
    return state.settings, state.life.records


def test_verls_listing_is_read_through_what_other_workers_print():
    lines = [f"(TaskRunner pid=7) {line}\n" for line in pformat(CONFIG, width=30).splitlines()]
    lines[3:3] = ["(Worker pid=8)   'nnodes': 99,\n", "(TaskRunner pid=7) a warning\n"]
    assert settings_and_records("Ray is up\n" + "".join(lines) + verl(1) + "(TaskRunner pid=7)  'later': 1,\n") == (
        FLAT,
        1,
    )


def test_a_trainers_arguments_are_read_to_their_closing_bracket():
    listing = (
        "Training parameters GRPOConfig(\nbeta=0.04,\nhub_token=abc,\ntemplate={% if x %}\n{% endif %},\nseed=1,\n)\n"
    )
    settings = {"beta": "0.04", "hub_token": "[masked]", "seed": "1"}
    assert settings_and_records(listing + "x=3,\n" + trl(1, 2)) == (settings, 2)


def test_megatrons_table_and_a_namespace_are_read():
    table = f"{'-' * 24} arguments {'-' * 24}\n  lr ........ 1e-06\n{'-' * 20} end of arguments {'-' * 20}\n  b ... 2\n"
    assert settings_and_records(table)[0] == {"lr": "1e-06"}
    namespace = "Arguments: Namespace(model='a, b', sizes=[1, 2], rate=0.5)\n"
    assert settings_and_records(namespace)[0] == {"model": "a, b", "sizes": "[1, 2]", "rate": "0.5"}


def test_a_listing_that_is_cut_short_loses_no_record():
    assert settings_and_records("GRPOConfig(\nbeta=0.04,\n" + trl(1, 5)) == ({"beta": "0.04"}, 5)


def test_a_setting_that_no_encoder_takes_is_still_saved():
    watch = Watch("{'actor_rollout_ref': {'name': \"a\\ud800\",\n" + " " * 23 + f"'seed': {10**30}}}}}\n" + verl(1))
    settings = watch.restart().pipeline.state.run.settings
    assert settings == {"actor_rollout_ref.name": "a?", "actor_rollout_ref.seed": "1e+30"}
