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


def steps_of(template, steps=(1, 2, 3)):
    """The template once for each step, with `<N>` for the step and `<R>` for a reward of a tenth of it."""
    return "".join(template.replace("<N>", str(step)).replace("<R>", f"{step / 10:.2f}") + "\n" for step in steps)


# Made-up lines in each trainer's layout, and the signals beside the reward that they hold.
LAYOUTS = {
    "AReaL": (
        """20260101-10:00:00.000 StatsLogger INFO: Epoch 1/2 Step <N>/50 Train step <N>/100 done.
20260101-10:00:00.000 StatsLogger INFO: Stats (1/1):
╒═════╤═════╤═════╤═════╕
│ ppo_actor/final_reward/avg │ 1.0000e-09 │ ppo_actor/seq_len/avg │ 3.2000e+02 │
├─────┼─────┼─────┼─────┤
│ ppo_actor/approx_kl/avg │ 1.0000e-03 │ ppo_actor/task_reward/avg │ <R> │
│ ppo_actor/prompt_len/avg │ 1.2000e+02 │                           │     │
╘═════╧═════╧═════╧═════╛""",
        {"length": 200},
    ),
    "NeMo-RL": (
        """========================= Step <N>/50 =========================
(Worker pid=5) INFO 02-26 04:11:07 [abstract.py:324] It took 0.078 seconds to wake up tags ['weights'].
📊 Training Results:
  • Loss: -0.0042
  • Generation KL Error: 0.0006
  • Avg Filtered Reward: 0.9900
  • Avg Total Reward: <R>
  • Mean Generation Length: 512.2500

⏱️  Timing:
  • reward_calculation: 0.06s (0.1%)""",
        {"length": 512.25, "loss": -0.0042, "sampler_kl": 0.0006, "phase_seconds{phase=reward_calculation}": 0.06},
    ),
    "Tinker": (
        """tinker_cookbook.utils.ml_log:279 [INFO]
          Step <N>
┏━━━━━━━━━━━━━━┳━━━━━━━━━━┓
┃ Metric       ┃ Value    ┃
┡━━━━━━━━━━━━━━╇━━━━━━━━━━┩
│ env/all/by_group/frac_mixed │ 0.750000 │
│ env/all/reward/total │ <R> │
│ optim/kl_sample_train_v1 │ 0.001000 │
└──────────────┴──────────┘""",
        {"tied": 0.25, "sampler_kl": 0.001},
    ),
    "EasyR1": (
        """(Runner pid=1) Step <N>
(Runner pid=1) actor:
(Runner pid=1)   grad_norm: 0.5
(Runner pid=1)   ppo_kl: 1.0e-05
(Runner pid=1) critic:
(Runner pid=1)   rewards:
(Runner pid=1)     mean: 0.9
(Runner pid=1)   score:
(Runner pid=1)     mean: <R>
(Runner pid=1) response_length:
(Runner pid=1)   mean: 212.5""",
        {"grad_norm": 0.5, "length": 212.5},
    ),
    "DeepSpeed-Chat": (
        "epoch: 0|step: <N>|ppo_ep: 1|act_loss: 0.02|cri_loss: 0.5|unsuper_loss: 0.0\naverage reward score: <R>\n-----",
        {"loss": 0.02, "value_loss": 0.5},
    ),
    "OpenRLHF": (
        """(Actor pid=2) Train epoch [1/1]:  50%|██  | 4/8 [00:04<00:04,  1.00s/it, act_loss=0.02, reward=0.<N>9, kl=0.002]
(PPOTrainer pid=1) INFO 01-01 10:00:00 ppo_trainer.py:547] ✨ Global step <N>: {'reward': <R>, 'return': 0.0, \
'response_length': 212.5, 'ppo_kl': 0.5, 'policy_loss': 0.25}""",
        {"length": 212.5, "loss": 0.25},
    ),
    "older OpenRLHF": (
        "Episode [1/1]:   4%|▍   | <N>/50 [00:50<17:20, 50.00s/it, policy_loss=0.25, reward=<R>, response_length=212]",
        {"length": 212, "loss": 0.25},
    ),
    "older prime-rl": (
        "10:00:00 SUCCESS Step <N> | Time: 9.10s | Reward: <R> | Throughput: 900.0 tokens/s | Seq. Length: 412.5 tokens/sample",
        {"length": 412.5},
    ),
    "prime-rl": (
        """10:00:00 SUCCESS Step <N> |    9.1s | Reward <R> | Trainable 60/64 (93.8%) | Turns 1.0 | Error 0.0% | Truncation 25.0%
╰─ math | Reward 0.9900 | Turns 1.0
10:00:00 DEBUG Micro Step 1/4 | Loss 9.0000 | Entropy 9.0000
10:00:01 SUCCESS Step <N> |    4.0s | Loss 0.0100 | Entropy 0.6000 | Mismatch KL 0.0007 | Grad. Norm 0.2000""",
        {"truncated": 0.25, "tool_calls": 1, "loss": 0.01, "entropy": 0.6, "grad_norm": 0.2}
        | {"failed{key=Error}": 0, "reward{source=math}": 0.99, "sampler_kl": 0.0007},
    ),
    "SkyRL": (
        """2026-05-01 10:00:00.000 | INFO     | skyrl.train.trainer:postprocess:9 - reward/avg_pass_at_8: 0.9, reward/avg_raw_reward: <R>
2026-05-01 10:00:00.000 | INFO     | skyrl.train.utils.tracking:log:9 - Step <N>:
{'generate/avg_num_tokens': '212.5000',
 'loss/avg_final_rewards': '0.9000',
 'policy/policy_kl': '0.0020',
 'reward/avg_raw_reward': '<R>',
 'trainer/global_step': <N>}""",
        {"length": 212.5, "kl": 0.002},
    ),
    "ROLL": (
        """[2026-01-01 10:00:00] [rlvr_pipeline.py (838)] [INFO] [DRIVER 0 / 1][PID 5] [{"prompt": "a", "response": "b"}]
[2026-01-01 10:00:00] [rlvr_pipeline.py (838)] [INFO] [DRIVER 0 / 1][PID 5] {"critic/score/mean": <R>, \
"token/response_length/mean": 212.5, "actor_train/grad_norm": 0.5, "critic/entropy/mean": 0.6}
[2026-01-01 10:00:00] [rlvr_pipeline.py (840)] [INFO] [DRIVER 0 / 1][PID 5] pipeline step <N> finished""",
        {"length": 212.5, "grad_norm": 0.5, "entropy": 0.6},
    ),
    "open-instruct": (
        """╭──────────────────── Metrics ────────────────────╮
│  objective  verifiable_reward: 9.00 | kl1_avg:  │
│             0.02                                │
│  val        sequence_lengths: 212.50 |          │
│             stop_rate: 0.75                     │
│  other      scores: <R> | training_step: <N>      │
╰─────────────────────────────────────────────────╯""",
        {"kl": 0.02, "length": 212.5, "truncated": 0.25},
    ),
    "oat": (
        """Trajectory(prompt='Step 9: reward = 0.7', response='loss: 3.5')
{'actor/no_eos_count': 2.0,
 'actor/num_data': 8.0,
 'actor/response_tok_len': 212.5,
 'actor/rewards': <R>,
 'misc/global_step': <N>,
 'train/policy_grad_norm': 0.5}""",
        {"length": 212.5, "truncated": 0.25, "grad_norm": 0.5},
    ),
    "torchtune": (
        "Step <N> | rewards:<R> successes:0.38 loss:0.02 kl_loss:0.002 response_lengths:212.5",
        {"loss": 0.02, "kl": 0.002, "length": 212.5},
    ),
    "torchtune PPO": ("Step <N> | scores:<R> rlhf_reward:-9.0 kl:0.002", {"kl": 0.002}),
    "nanochat": (
        """Step <N>/467 | Example step 1 | Pass 0 | loss: 0.002000 | Average reward: 0.5
Step <N>/467 | Average reward: <R> | Average sequence length: 212.50""",
        {"length": 212.5},
    ),
    "mlx-lm-lora": (
        """================================================================================
Iter <N>:
--------------------------------------------------------------------------------
Loss: 0.021
Total Rewards:  \u03bc=<R>, \u03c3=0.200
KL Divergence: 0.002000
Generation Stats:
  • Avg tokens: 212.5
  • Hit limit: 12.5%
================================================================================""",
        {"reward_std": 0.2, "all_tied": 0, "loss": 0.021, "kl": 0.002, "length": 212.5, "truncated": 0.125},
    ),
}
