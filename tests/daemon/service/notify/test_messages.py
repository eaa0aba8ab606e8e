import json

from tests.support.logs import FINISHED, TRACEBACK, append, trl
from tests.support.processes import eventually
from tests.support.receiver import Receiver


def test_a_finish_is_told_only_to_those_who_ask_with_its_best_checkpoint_and_a_link(start_daemon, tmp_path, receiver):
    hooks = f"[{{url = '{receiver.url}/yes', finished = true}}, {{url = '{receiver.url}/no'}}]"
    (config := tmp_path / "rollwatch.toml").write_text(f"http.public_url = 'https://watch.example/'\nwebhook = {hooks}")
    daemon = start_daemon(log := tmp_path / "a b.log", "--config", config)
    for end, score in (10, 0.3), (20, 0.6), (30, 0.55):
        append(
            log, trl(end - 9, end) + f"{{'eval_reward': {score}}}\nSaving model checkpoint to out/checkpoint-{end}\n"
        )
    append(log, FINISHED)
    eventually(lambda: receiver.received and daemon.metric("rollwatch_outbox_depth") == 0)
    ((path, _, note),), run = receiver.requests, daemon.runs()["a b"]
    assert (path[-4:], note["status"], note["checkpoint"]) == ("/yes", "finished", "out/checkpoint-20")
    assert note["message"].startswith(f"{run['verdict']} {run['learning']['text']}")
    assert note["link"] == "https://watch.example/#run=a+b"


def test_many_failures_are_a_digest_in_chat_and_one_message_each_in_json(start_daemon, tmp_path, receiver):
    chat = Receiver()
    try:
        hooks = f"webhook = [{{url = '{receiver.url}'}}, {{url = '{chat.url}', format = 'slack'}}]"
        (config := tmp_path / "rollwatch.toml").write_text(hooks)
        chat.refusal, daemon = (503, {}), start_daemon(tmp_path, "--config", config)
        for number in range(40):
            append(tmp_path / f"run-{number}.log", trl(1, 3) + TRACEBACK)
        assert len({note["incident"] for note in receiver.firing(40)}) == 40
        chat.refusal = None
        eventually(lambda: daemon.metric("rollwatch_outbox_depth") == 0)
        (digest,) = map(json.dumps, chat.received)
        assert "40 critical crash" in digest
        assert "And 28 more" in digest
        assert "(action: look): The run died" in digest
    finally:
        chat.close()
