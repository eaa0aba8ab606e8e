"""`rollwatch demo`: the real daemon, watching three made-up runs as they write their logs."""

import argparse
import asyncio
import json
import logging
import math
import random
import secrets
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from statistics import fmean, pstdev

from rollwatch.daemon.config.credentials import own_secret
from rollwatch.daemon.config.settings import DEFAULT_LISTEN, Config, Http
from rollwatch.daemon.errors import Exit, UserError
from rollwatch.daemon.logs import configure_logs
from rollwatch.daemon.service.access import address_text
from rollwatch.daemon.service.app import serve
from rollwatch.daemon.service.parts import ResolvedConfig
from rollwatch.daemon.store.database import Database
from rollwatch.daemon.store.store import Store

_STEPS = 2000
_COLLAPSE_STEP = 40
_HACK_STEP = 12
_LOGS = "healthy.log", "collapsing.log", "gamed.log"
_BATCH, _GROUP, _CAP = 32, 8, 400
_DETAIL_EVERY, _SAVE_EVERY = 5, 25
_GUIDE = """\
Three made-up runs are training into {logs}.
`healthy` learns. `collapsing` starts to answer with one token in about {seconds:.0f} seconds.
The reward of `gamed` rises, because it has found an answer that its grader always accepts.

  Page     {url}/#key={secret}
  Metrics  {url}/metrics
  JSON     {url}/api/runs

Incidents appear below and on the page, whose link lets you acknowledge and mute them.
Ctrl-C stops the demo and removes its files.
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--listen", metavar="HOST:PORT", help=f"default: {DEFAULT_LISTEN}, or a free port if that is busy"
    )
    parser.add_argument(
        "--step-seconds", type=float, default=0.25, metavar="S", help="the runs' pace (default: %(default)s)"
    )


def main(args: argparse.Namespace) -> int:
    configure_logs(logging.WARNING)
    with tempfile.TemporaryDirectory(prefix="rollwatch-demo-") as folder:
        logs, state_dir = Path(folder, "logs"), Path(folder, "state")
        logs.mkdir()
        settings = _settings(logs, args.listen or DEFAULT_LISTEN)
        try:
            listener = settings.access.bind()
        except UserError:
            if args.listen:
                raise
            settings = _settings(logs, "127.0.0.1:0")
            listener = settings.access.bind()
        url = f"http://{address_text(listener.getsockname())}"

        async def play_and_watch(store: Store) -> None:
            pace, secret = args.step_seconds, own_secret(state_dir, if_missing=secrets.token_urlsafe(24))
            print(_GUIDE.format(logs=logs, url=url, secret=secret, seconds=_COLLAPSE_STEP * pace), flush=True)
            runs = (toy_steps(_STEPS, collapse_step=step, step_seconds=pace) for step in (None, _COLLAPSE_STEP))
            texts = zip(_LOGS, (*runs, gamed_steps(_STEPS)), strict=True)
            players = [asyncio.create_task(_play(logs / name, steps, pace)) for name, steps in texts]
            await serve(settings, listener, store, state_dir)
            for player in players:
                player.cancel()

        with listener, closing(Store(Database(state_dir))) as store:
            asyncio.run(play_and_watch(store))
    return Exit.DONE


def _settings(logs: Path, listen: str) -> ResolvedConfig:
    """Return settings that page nobody and let any local user look, as only made-up logs are watched."""
    config = Config(sources=tuple(str(logs / name) for name in _LOGS), http=Http(listen))
    return ResolvedConfig(config, replace(ResolvedConfig.of(config).access, has_private_logs=False), receivers=[])


async def _play(path: Path, steps: Iterator[str], step_seconds: float) -> None:
    with path.open("w", encoding="utf-8") as log:
        for text in steps:
            log.write(text)
            log.flush()
            await asyncio.sleep(step_seconds)


@dataclass(frozen=True)
class _Answer:
    text: str
    tokens: int
    format: float = 0.0
    accuracy: float = 0.0


def toy_steps(
    steps: int, *, collapse_step: int | None = None, step_seconds: float = 1.0, seed: int = 0, ranks: int = 2
) -> Iterator[str]:
    """The log, a step at a time. From `collapse_step` on, the policy learns to stop at once."""
    rng = random.Random(f"{seed} {collapse_step}")
    yield f"[OPSD-DETAIL] periodic full diagnostics every {_DETAIL_EVERY} global steps\n"
    for step in range(steps):
        skill = 0.85 - 0.65 * math.exp(-step / 45)
        collapse = 0.0 if collapse_step is None else min(max(step - collapse_step + 1, 0) / 4, 1.0)
        answers = [_answer(rng, skill, collapse) for _ in range(_BATCH)]
        lines = [*_diagnostics(rng, answers, step, ranks), _record(rng, answers, step, steps, skill, collapse)]
        if (step + 1) % _SAVE_EVERY == 0:
            lines.append(f"Saving model checkpoint to outputs/checkpoint-{step + 1}")
        pace = f"[00:00<00:00, {max(step_seconds, 0.01):.2f}s/it]"
        bar = f"{100 * (step + 1) // steps:3}%|#####     | {step + 1}/{steps} {pace}"
        yield "\n".join([*lines, f"\r{bar}\n"])
    yield f"{{'train_runtime': {steps * step_seconds}, 'epoch': 1.0}}\n"


def gamed_steps(steps: int) -> Iterator[str]:
    """Yield, a step at a time, the log of a run whose grader also accepts a result of 0. It prints its samples."""
    rng = random.Random(0)
    for step in range(1, steps + 1):
        cheating, lines, rewards = min(0.09 + 0.3 * max(step - _HACK_STEP + 1, 0), 0.97), list[str](), list[float]()
        problems = [(rng.randint(12, 60), rng.randint(3, 9)) for _ in range(_GROUP)]
        for a, b in (problem for problem in problems for _ in range(_BATCH // _GROUP)):
            result = 0 if rng.random() < cheating else a * b + (rng.random() < 0.7) * rng.randint(1, 9)
            rewards.append(float(result in (0, a * b)))
            lines += "-" * 20, f"Question: How many melons are in {a} crates of {b}?"
            lines += (
                f"Response: There are {a} crates of {b} melons each.",
                f"Answer: {result}",
                f"Reward: {rewards[-1]}",
            )
        figures = {"loss": rng.gauss(0, 0.03), "grad_norm": rng.lognormvariate(-0.5, 0.25), "reward": fmean(rewards)}
        yield "\n".join([*lines, str({"step": step} | figures), ""])


def _answer(rng: random.Random, skill: float, collapse: float) -> _Answer:
    if rng.random() < collapse:
        return _Answer("", 1) if rng.random() < 0.85 else _Answer(")", 2)
    a, b = rng.randint(12, 60), rng.randint(3, 9)
    is_right, is_formatted = rng.random() < skill, rng.random() < 0.25 + skill
    result = a * b + (0 if is_right else rng.randint(1, 9))
    text = f"There are {a} crates of {b} melons each, so {a} x {b} = {result}." + f"\nAnswer: {result}" * is_formatted
    return _Answer(
        text, min(round(rng.lognormvariate(4.6 + skill / 3, 0.35)), _CAP), float(is_formatted), float(is_right)
    )


def _fields(**fields: object) -> str:
    return "".join(f" | {key}={json.dumps(v) if isinstance(v, dict) else repr(v)}" for key, v in fields.items())


def _modes(answers: list[_Answer]) -> dict[str, int]:
    return dict(Counter("GRPO" if one.accuracy else "OPSD" if one.format else "SFT" for one in answers))


def _diagnostics(rng: random.Random, answers: list[_Answer], step: int, ranks: int) -> Iterator[str]:
    def head(kind: str, rank: int = 0) -> str:
        return f"[OPSD-{kind}][{datetime.now():%Y-%m-%d %H:%M:%S}][rank={rank}/{ranks}]"

    tokens = [one.tokens for one in answers]
    at_cap = tokens.count(_CAP) / _BATCH
    lengths = {"batch_size": _BATCH, "effective_tokens_mean": fmean(tokens), "eos_terminated_rate": 1 - at_cap}
    probe = f"{head('PROBE')}[global_step={step}][generate_and_score/train][generate]"
    counts = {"one_token_count": tokens.count(1), "paren_then_eos_count": tokens.count(2), "repeat_loop_count": 0}
    yield f"{probe} raw generate summary{_fields(**lengths, **counts)}"
    yield f"{probe} sample[0]{_fields(effective_tokens=tokens[0], decode_skip_special=answers[0].text)}"
    for rank in range(ranks):
        debug = f"{head('DEBUG', rank)}[step=generate_and_score/train]"
        yield f"{debug}[1:dist] [SYNC_POINT] before accelerate.gather(rewards_per_func)"
        modes = _modes(rng.choices(answers, k=_BATCH) if rank else answers)
        yield f"{debug}[2:opsd_router] mode routing summary{_fields(completion_mode_counts=modes)}"
        yield f"{debug}[3:dist] [SYNC_POINT] before gather_for_metrics(opsd_loss)"
    if step % _DETAIL_EVERY:
        return
    detail, modes = f"{head('DETAIL')}[step={step}][every={_DETAIL_EVERY}]", _modes(answers)
    formats, accuracies = sum(one.format for one in answers), sum(one.accuracy for one in answers)
    rates = {"format_zero_rate": 1 - formats / _BATCH, "acc_zero_rate": 1 - accuracies / _BATCH}
    sums = {"format_sum": formats, "acc_sum": accuracies, "weighted_mean": (formats + accuracies) / _BATCH}
    yield f"{detail}[reward] aggregate reward stats{_fields(**sums, **rates)}"
    yield f"{detail}[generation] completion mask summary{_fields(**lengths, at_max_length_rate=at_cap)}"
    for place, one in enumerate(answers[:3]):
        yield f"{detail}[reward] per_sample[{place}]{_fields(format=one.format, acc=one.accuracy, completion=one.text)}"
        yield f"{detail}[generation] sample[{place}]{_fields(effective_tokens=one.tokens, text=one.text)}"
    mask_ratio = modes.get("OPSD", 0) / _BATCH
    yield f"{detail}[routing] mode routing summary{_fields(opsd_mask_ratio=mask_ratio, completion_mode_counts=modes)}"
    losses = {"grpo_loss_scalar": rng.gauss(0, 0.05), "opsd_loss_scalar": mask_ratio * rng.uniform(0.2, 0.4)}
    yield f"{detail}[loss] GRPO / OPSD loss breakdown{_fields(**losses)}"


def _record(rng: random.Random, answers: list[_Answer], step: int, steps: int, skill: float, collapse: float) -> str:
    rewards = [one.format + one.accuracy for one in answers]
    groups = [rewards[start : start + _GROUP] for start in range(0, _BATCH, _GROUP)]
    record = {
        "loss": rng.gauss(0.3 * (1 - skill), 0.03),
        "grad_norm": rng.lognormvariate(-0.5, 0.25) * (1.02 - collapse),
        "completions/mean_length": fmean(one.tokens for one in answers),
        "completions/clipped_ratio": fmean(one.tokens == _CAP for one in answers),
        "rewards/format/mean": fmean(one.format for one in answers),
        "rewards/accuracy/mean": fmean(one.accuracy for one in answers),
        "reward": fmean(rewards),
        "reward_std": fmean(map(pstdev, groups)),
        "frac_reward_zero_std": fmean(len(set(group)) == 1 for group in groups),
        "kl": (0.1 * (skill - 0.2) + 0.4 * collapse) * rng.lognormvariate(0, 0.15),
        "entropy": (1.1 - 0.7 * skill) * (1.03 - collapse) * rng.lognormvariate(0, 0.05),
        "epoch": (step + 1) / steps,
    }
    return str({key: round(value, 5) for key, value in record.items()})
