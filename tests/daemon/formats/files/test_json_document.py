import json

import pytest

from rollwatch.daemon.formats import mappings
from tests.support.files import json_lines, read, records, rewrite, training
from tests.support.logs import Watch, trl

STEPS = [{"step": step, **fields} for step, fields in training(6)]
CURVES = {key: [one[key] for one in STEPS] for key in ("loss", "reward", "kl")}


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize(
    "document",
    [
        STEPS,
        {"config": {"betas": [0.9, 0.95], "note": "} { ]"}, "history": STEPS},
        {"results": {"steps": STEPS}},
        CURVES | {"eval_reward": [0.1, 0.2, 0.3]},
        {"steps": [1, 2, 3, 4, 5, 6], **CURVES},
    ],
    ids=["list", "named list", "nested list", "curves", "curves with steps"],
)
def test_each_shape_gives_the_same_records(document, indent):
    assert [fields for _, _, fields in records(read(json.dumps(document, indent=indent)))] == STEPS


def test_curves_past_the_limit_are_refused_with_a_remedy():
    run = read(json.dumps({"loss": [1] * 250_001}) + "\n").run
    assert (run.train_records, "more than 250,000 steps" in run.verdict) == (0, True)


def test_curves_are_read_as_they_are_saved_again_with_no_last_newline():
    watch = Watch()
    for steps in 3, 6:
        text = json.dumps({key: values[:steps] for key, values in CURVES.items()}, indent=2)
        rewrite(watch, text.removesuffix("}")).pause()
    assert [fields for _, _, fields in records(watch)] == STEPS


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize(
    "document", [{"rewards": [0, 1, 1, 0]}, {"turns": [{"step": step, "reward": 0} for step in range(4)]}]
)
def test_samples_and_turns_are_no_steps(document, indent):
    assert read(json.dumps(document, indent=indent)).run.train_records == 0


def test_json_lines_that_hold_lists_are_no_document():
    rows = [{"step": step, "losses": [1, 2, 3], "rewards": [0, 1, 1, 0]} for step in (1, 2)]
    assert read(json_lines(rows)).run.signals["reward"].count == 2


def test_a_log_that_begins_with_a_printed_config_goes_on_as_a_log():
    assert (
        read(
            json.dumps({"reward_weights": [1, 2, 3], "layers": [{"n": 1}]}, indent=2) + "\n" + trl(1, 3)
        ).run.train_records
        == 3
    )


def test_an_entry_is_parsed_once_however_many_objects_it_holds(monkeypatch):
    entry = {"step": 1, "loss": 0.5, "tasks": [{"id": number} for number in range(500)]}
    text, parsed, parse = json.dumps([entry], indent=1), [], mappings.parse
    monkeypatch.setattr(mappings, "parse", lambda text: parsed.append(len(text)) or parse(text))
    assert read(text).run.train_records == 1
    assert sum(parsed) < len(text)
