"""Made-up inputs from which the fuzzer starts. Each is short, so that an edit is likely to land where it matters."""

import json

from msgspec import to_builtins

from rollwatch.daemon.cli.demo import toy_steps
from rollwatch.daemon.formats.files.wandb_mirror import FIRST_LINE
from rollwatch.processors.events import Error
from tests.support.files import json_lines, notebook
from tests.support.logs import FINISHED, TRACEBACK, bar, trl, verl
from tests.support.trainers import LAYOUTS, SLIME, detail, probe, state_file, steps_of


def _json_lines(*rows: object) -> str:
    return json_lines(rows)


def _after_a_step(*texts: str) -> list[str]:
    return [f"{_STEP}{text}\n" for text in texts]


_STEP = "{'loss': 0.5, 'reward': 0.25, 'epoch': 0.1}\n"
_ROWS = [{"step": step, "loss": 0.5, "reward": step / 4} for step in (1, 2, 3)]
_PREFIXES = (
    *(
        "[rank0]: ",
        "[1,0]<stdout>: ",
        " 3: ",
        "(Runner pid=12, ip=10.0.0.1) ",
        "[pod/a/b] ",
        "trainer-1  | ",
        "node1: ",
    ),
    *("I0101 10:00:00.123 45 train.py:6] ", "Jan  1 10:00:00 host python[7]: ", "\x1b[36m(Runner pid=1)\x1b[0m "),
    *("2026-01-01 10:00:00,123 - a.b - INFO - ", "[2026-01-01 10:00:00][a.b][INFO] - ", "INFO:root:", "[INFO|a.py:1] "),
    *("2026-01-01T10:00:00Z stdout F ", "10:00:00.000 | INFO     | a.b:c:9 - ", "a.b:12 [INFO] "),
)
_LOOPS = (
    "[step <N>/200] correct=3/4 rewards=['<R>', '<R>'] loss=-0.0051 acc 37.5% | 1.2k tok/s",
    "step: <N>, reward: tensor(<R>, device='cuda:0'), loss: tensor(0.2000, grad_fn=<MeanBackward0>)",
    "--- Step <N>/100 ---\nSample 1:\n  reward: 1.0\n  Mean reward: <R> ± 0.2 (std 0.1)\n  损失: 0.2",
    "Step <N>\n+--------+-------+\n| reward | <R> |\n| loss   | 0.2 |\n+--------+-------+",
    "Epoch 1/3, Batch <N>/100, Loss: 0.21, Reward: <R>\nEval step <N> metrics: {'accuracy': {'mean': 0.5}}",
)

PROGRESS_TABLE = (
    "<div><progress value='2' max='9'></progress> [2/9 00:10 < 00:50, 0.5 it/s, Epoch 0/1]</div><table><thead><tr>"
    "<th>Step</th><th>Training Loss</th><th>reward</th></tr></thead><tbody><tr><td>1</td><td>0.5</td><td>0.25</td></tr>"
    "<tr><td>2</td><td>No log</td><td>0.5</td></tr></tbody></table>"
)

TEXTS: dict[str, list[str]] = {
    "dicts": [
        _STEP * 2 + FINISHED,
        trl(1, 2),
        _json_lines(*_ROWS, {"step": 3, "eval_reward": 0.5, "nested": {"a": [1, 2]}}),
        "{'loss': '0.5', 'kl': np.float64(0.1), 'reward': tensor(0.5), 'global_step/max_steps': '3/9'}\n",
        _json_lines({"message": "reward_batch", "count": 4, "mean_reward": 0.5, "role": "center"}),
    ],
    "verl": [verl(1) + verl(2, val__reward=0.1) + "[response] an answer\n"],
    "slime": [SLIME],
    "trimode": [
        *(_STEP + line for line in dict.fromkeys("".join(toy_steps(1, ranks=2)).splitlines(keepends=True))),
        probe("n=4 | text='a | b' | ids=[1, 2]") + detail("routing", "modes={'a': 1}"),
    ],
    "loops": [steps_of(template) for template in _LOOPS]
    + ["step  loss  reward\n1  0.5  0.1\n2  0.4  0.2\n3  0.3  0.3\n"],
    "layouts": [steps_of(template, (1, 2)) for template, _ in LAYOUTS.values()],
    "prefixes": [f"{prefix}step:1 - critic/score/mean:0.5\n" for prefix in _PREFIXES],
    "bars": [
        bar(1, 9) + _STEP + bar(2, 9) + "\r" + " " * 20 + "\r",
        "Train: 10%|█ | 1/10 [00:01<00:09, 1.00it/s, loss=0.2, reward=0.5]\n 20%|██ | 2/1" + _STEP,
    ],
    "errors": _after_a_step(
        TRACEBACK + "\nDuring handling of the above exception, another exception occurred:\n\n" + TRACEBACK,
        'Traceback (most recent call last):\n  File "a.py", line 1, in f\n    ^^^\nHaHa a.b.Error: no',
        '  + Exception Group Traceback (most recent call last):\n  |   File "a.py", line 1\n  | ValueError: x',
        "╭─── Traceback (most recent call last) ───╮\n│ /a.py:1 in f │\n╰───╯\nValueError: x",
        "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB",
        "ray.exceptions.RayTaskError(ValueError): ray::Worker.run() (pid=1, ip=10.0.0.1)",
        "slurmstepd: error: *** JOB 1 ON n1 CANCELLED AT 2026-01-01T10:00:00 DUE TO TIME LIMIT ***",
        "srun: error: n1: tasks 0-3: Exited with exit code 1\nrun.sh: line 3: 12 Killed python a.py",
        "E0101 10:00:00.000 1 api.py:1] failed (exitcode: -9) local_rank: 0 (pid: 1)",
        "[launch.py:1] ['python', 'a.py'] exits with return code = -9\nFatal Python error: Segmentation fault",
    ),
    "launcher": [
        f"rollwatch(41): Launch 1: python train.py\n{_STEP}[prompt] Why?\n[response] Be\n{stop}"
        f"rollwatch(41): The job has ended with status {status}.\n"
        for stop, status in (("", 0), ("", -9), ("rollwatch(41): Stopping the job, because it hangs.\n", 1))
    ],
    "milestones": _after_a_step(
        "***** Running training *****\n  Num Epochs = 2\n  Total optimization steps = 1,000",
        "Saving model checkpoint to out/checkpoint-5\nDeleting older checkpoint [out/checkpoint-1] due to a limit",
        "Total training steps: 9\nSetting global step to 4\nResuming from out/global_step_4\npipeline complete!",
    ),
    "settings": [
        "{'actor_rollout_ref': {'actor': {'lr': 1e-06,\n" + " " * 33 + "'ids': [1,\n    2]}}}\n" + _STEP,
        "GRPOConfig(\nbeta=0.04,\nmax_steps=9,\n)\nNamespace(lr=0.1, name='a', ids=[1, 2])\n" + _STEP,
        "------------ arguments ------------\n  lr ........ 0.1\n------------ end of arguments ------------\n" + _STEP,
    ],
    "completions": _after_a_step(
        "╭── Step 1 ──╮\n│ ┃ Prompt ┃ Completion ┃ │\n│ │ a sum │ it is 4 │ │\n│ └──┴──┘ │\n╰──╯"
    ),
    "sample-blocks": [
        _STEP + text * 17
        for text in (
            "---------- Question:\nWhy?\nAnswer:\n4\nResponse:\n<think>so</think> \\boxed{4}\nExtracted:\n4\n",
            "[prompt] Why?\n[response] 四 #### 4\n[ground_truth] 4\n[score] 1.0\n",
            "---------- 04-13-01-35-02 Accuracy reward: 1.0 ----------\nContent: <answer>4</answer>\nSolution: 4.\n",
            "## Step 2\n**Prompt:** Why?\n**Completion:** 4\n**Rewards:** accuracy=1.0, total=1.0\n",
        )
    ],
    "wandb-tables": [
        _json_lines({"columns": ["step", "input_1", "output_1", "score_1"], "data": [[0, "a", "b", 1]] * 17}),
        _json_lines({"columns": ["query", "response", "reward"], "data": [["a", "b", 1]] * 17}),
    ],
    "json-documents": [
        *(state_file(3, indent=indent) for indent in (None, 2)),
        *(json.dumps(_ROWS, indent=indent) for indent in (None, 1)),
        json.dumps({"step": [1, 2, 3], "loss": [0.5, 0.4, 0.3], "reward": [0.1, 0.2, 0.3]}, indent=1),
    ],
    "csv": [
        'step,loss,reward,note\n1,0.5,0.1,"a ""b""\nc"\n2,,0.2,\n3,0.3,0.3,d\n',
        "step;loss;reward\r\n1;0,5;0,1\r\n2;0,4;0,2\r\n",
        "step\tkey\tvalue\n1\tloss\t0.5\n1\treward\t0.1\n2\tloss\t0.4\n",
        '"Step","a - reward","a - reward__MIN","b - reward"\n"1","0.1","0.1","0.2"\n"2","0.2","0.2",""\n',
        "Wall time,Step,Value\n1700000000.5,1,0.5\n1700000001.5,2,0.4\n",
        "step,prompt,completion,reward\n1,a,b c,1.0\n1,a,d,0.0\n2,e,f,0.5\n",
    ],
    "notebook": [
        notebook([{"text": [_STEP, _STEP]}, {"ename": "KeyError", "evalue": "'a'"}]),
        notebook([{"data": {"text/html": [PROGRESS_TABLE], "image/png": "AAAA"}}]),
    ],
    "rollouts": [
        _json_lines(*({"input": "a", "output": "b c", "score": 1.0, "step": step, "acc": 0} for step in (1, 1, 2))),
        _json_lines(*({"step": step, "completions": ["a", "b"], "rewards": [1, 0], "uid": 7} for step in (1, 2))),
        _json_lines({"step": 1, "completion": [{"role": "assistant", "content": "a"}], "rewards": {"format": 1}}),
    ],
    "recording": [
        _json_lines(
            {"rollwatch": 1, "event": "begin", "step": 0, "total_steps": 9},
            {"rollwatch": 1, "event": "settings", "settings": {"beta": 0.1}},
            {"rollwatch": 1, "event": "metrics", "step": 1, "metrics": _ROWS[0]},
            {"rollwatch": 1, "event": "progress", "step": 2, "step_seconds": 1.5},
            {"rollwatch": 1, "event": "saved", "step": 2, "path": "out/checkpoint-2", "deleted": [1]},
            {"rollwatch": 1, "event": "exception", "rank": 0, "traceback": ["KeyError: 1"]},
        )
    ],
    "wandb-mirror": [
        f"{FIRST_LINE}\n"
        + _json_lines(
            {"_settings": {"beta": 0.1}, "_total_steps": 9, "_step": -1},
            *({"_step": row["step"], **row} for row in _ROWS),
            {"_rewound": True, "_step": 1},
            {"_step": 2, "reward": 0.5},
            {"_state": "failed", "_step": 3, "_causes": to_builtins([Error("exception", "main", "KeyError: 'a'")])},
        )
    ],
}

SWANLAB_CONFIG = """\
max_steps:
  desc: ''
  sort: 0
  value: 9
trainer:
  desc: ''
  sort: 1
  value:
    '0': 'it''s: long
      and folded'
    logger:
    - console
    - lr: 1.0e-06
"""
TRACKED = """\
0 args/text_summary {"max_steps": 9, "beta": 0.1}
0 max_steps 9
0 global_batch_size 2
1 train/global_step 1
1 train/reward 0.25
2 train.loss 0.5
2 train/reward 0.5
2 train.advantages._type "histogram"
3 eval/reward 0.5
3 stderr RuntimeError: CUDA out of memory
"""

SECRETS = [
    f"login(token='hf_{'aB1' * 11}') sk-{'a1' * 12} AKIA{'A1' * 8} wandb {'0a' * 20}",
    "train.py --api-key abcd12345678 --hub_token=abcd12345678 {'password': \"a b\", 'eos_token': '</s>'}",
    f"https://me:word@host.example/a?sig={'a1' * 9} https://hooks.example/services/T1/B2/c https://a.example/b/webhook/c",
    f"Authorization: Bearer {'a1' * 9}\n-----BEGIN PRIVATE KEY-----\n{'QUJD' * 5}\napi_key ........ abcd12345678",
]

JOURNAL = _json_lines(
    *(
        {"__CURSOR": "s=1", "__REALTIME_TIMESTAMP": "1700000000000000", "MESSAGE": message, "_LINE_BREAK": "line-max"}
        for message in ("step 1", [13, 97], ["a", [98]], None)
    )
)

CONFIGS = [
    'sources = ["a/*.log", "journald:a"]\n[http]\nlisten = "127.0.0.1:1"\n[limits]\nruns = 5\nretention_days = 1.5\n',
    "[[format]]\nkeys.reward = 'r'\npattern = '^it (?P<step>\\d{1,9}) (?=r)r=(?P<reward>[^ ]+)(a|b){2}'\n",
    '[[job]]\nname = "a"\non = ["alert"]\ncommand = ["sh", "-c", "echo $0", "{run}"]\ntimeout_seconds = 5\n',
    '[rules.stall]\nenabled = false\n[[override]]\nruns = "a*"\nrules.stall.enabled = true\n',
    '[[webhook]]\nurl_env = "A"\nseverity = "warning"\n[[run]]\nname = "a"\nfiles = ["a.out", "a.err"]\n',
]

BUNDLE_SPEC = """\
version = 1
root = "a"
redact = { drop = ["b"], forbid = ["c"] }
tokenizer = [{ name = "d" }]
absent = [{ label = "e", rows = 2 }]
[[files]]
include = ["**/*.{json,jsonl}"]
action = "gzip"
"""

BUNDLE_OF_LINES = """\
root = "source"
redact = { drop = ["session"], forbid = ["tinker://"] }
[[files]]
include = ["*.jsonl"]
action = "gzip"
"""

BUNDLED_LINES = _json_lines({"id": "a", "session": "b", "ids": [1, 2], "more": {"reward": 0.5}}, {"text": "答\n"})

PATTERNS = [
    r"^it (?P<step>\d{1,9}) (?=r)r=(?P<reward>[^ ]+) (a|aa)+b",
    r"(?ix) (?#note) [[:alpha:]\]]{e} \N{BULLET}? (?P<loss>(?:\S*?){2,5})(?P=loss)(?(1)a|b)(?>c*+)(?<!d)",
]

FILE_NAMES = [
    "runs/a/slurm-123.out\nruns/a/slurm-123.err\nruns/a/train_rank0.log\nruns/a/train_rank1.log\njob.o12\n",
    "a/node-0/local_rank_1/stderr.log\nb/lr1e-6_seed3_resume2-2026-01-01_10-00.log.gz\nattempt_0/1/stdout.log\n",
    "out/checkpoint-5/trainer_state.json\ndump/12.jsonl\ntb/Jan01_10-00-00_n1/events.out.tfevents.1700000000.n1\n",
    "swanlog/run-20260101_100000-ab12/run-ab12.swanlab\ntrackio/inbox/0123456789abcdef/00000001.jsonl\nmlflow.db\n",
    "wandb/run-20260101_100000-ab12/run-ab12.wandb\nwandb/offline-run-20260101_100010-ab12/run-ab12.wandb\n",
]
