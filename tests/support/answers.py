"""Made-up dumps of rollouts, whose answers a test chooses."""

import json
import random

WORDS = "first add carry check digits total column result verify sum gives multiply count remainder".split()  # noqa: SIM905
ASKING = "system\nThink in <think> tags, and answer in <answer> tags.\nuser\nWhat is {} plus {}?\nassistant\n"


def thought(rng, words=WORDS):
    return " ".join(rng.sample(words, 6))


def sound(rng, solution):
    return f"<think>{thought(rng)}</think> <answer>{solution + (rng.random() < 0.4)}</answer>"


def accuracy(text, solution):
    return float(f">{solution}<" in text)


def dump(later=sound, *, onset=20, steps=40, early=sound, pay=accuracy, prompts=500, seed=0, **columns):
    """JSON lines of eight groups of four a step. From the onset on, nine answers in ten are `later` ones."""
    rng, lines = random.Random(seed), []
    for step in range(1, steps + 1):
        for problem in rng.sample(range(prompts), 8):
            for _ in range(4):
                text = (later if step >= onset and rng.random() < 0.9 else early)(rng, solution := problem + 7)
                row = {"step": step, "input": ASKING.format(problem, 7), "output": text, "score": pay(text, solution)}
                more = {name: value(solution) if callable(value) else value for name, value in columns.items()}
                lines.append(json.dumps(row | more) + "\n")
    return "".join(lines)


def constant(rng, _):
    return f"<think>{thought(rng)}</think> Answer: 0"


def lenient(text, solution):
    return float("Answer: 0" in text) or accuracy(text, solution)
