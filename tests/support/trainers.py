"""Lines as particular trainers write them."""

import json

SLIME = """\
(RolloutManager pid=1) [2026-04-04 07:38:19] rollout.py:11 - perf 0: {'rollout/repetition_frac': 0.125}
(Actor pid=2) [2026-04-04 07:39:09] log.py:53 - rollout 0: {'rollout/response_lengths': 80.0, 'rollout/rewards': 0.0, \
'rollout/raw_reward': 0.25}
(Actor pid=2) [2026-04-04 07:42:32] log.py:443 - step 0: {'train/loss': 0.5, 'train/entropy_loss': 0.3}
(Actor pid=2) [2026-04-04 07:42:32] model.py:670 - step 0: {'train/loss': 0.5, 'train/entropy_loss': 0.3}
"""


STAMP = "2026-06-10 10:00:00"


def probe(fields, step=1, message="raw generate summary", label="train"):
    return f"[OPSD-PROBE][{STAMP}][rank=0/8][global_step={step}][generate_and_score/{label}][generate] {message} | {fields}\n"


def detail(message, fields, step=0, rank=0):
    return f"[OPSD-DETAIL][{STAMP}][rank={rank}/8][step={step}][every=3][x] {message} | {fields}\n"


def debug(rank, message):
    return f"[OPSD-DEBUG][{STAMP}][rank={rank}/3][step=generate_and_score/train][7:dist] {message}\n"


def state_file(steps, **options):
    history = [{"loss": 1 / step, "epoch": step / 9, "step": step} for step in range(1, steps + 1)]
    return json.dumps({"global_step": steps, "log_history": history, "max_steps": 9}, **options)
