"""Times `report` on a large dump of long answers, beside Python's json decoding the same lines.

python -m benchmarks.samples [--megabytes 1000] [--samples-a-step 256]
"""

import argparse
import json
import random
import sys
import tempfile
from pathlib import Path

from benchmarks.harness import ROLLWATCH, Scoreboard, measure

ANSWER_WORDS = 1300
GROUP = 8
_DECODE = "import json, sys\nfor line in open(sys.argv[1], encoding='utf-8'): json.loads(line)"


def write_dump(path: Path, megabytes: int, samples_a_step: int) -> tuple[int, float]:
    """Write verl's layout, with words that go on being new. Return the number of samples and the last step's reward."""
    rng, count, rewards = random.Random(0), 0, list[float]()
    words = ["".join(rng.choices("abcdefghijklmnopqrstuvwxyz", k=rng.randint(2, 8))) for _ in range(50_000)]
    weights = [1 / rank for rank in range(10, len(words) + 10)]
    sentences = [" ".join(rng.choices(words, weights, k=13)) + rng.choice([". ", ". ", ".\n\n"]) for _ in range(500)]
    with path.open("w", encoding="utf-8") as file:
        while file.tell() < megabytes * 10**6:
            rewards = [float(rng.random() < 0.5) for _ in range(samples_a_step)]
            for reward in rewards:
                problem = count // GROUP % 9000
                prompt = f"system\nThink, then answer.\nuser\nProblem {problem}: {sentences[problem % 500]}"
                thought = "".join(rng.choices(sentences, k=ANSWER_WORDS // 13))
                answer = f"<think>\n{thought} w{count}\n</think>\n<answer>{count % 97}</answer>"
                row = {
                    "input": prompt,
                    "output": answer,
                    "gts": "x",
                    "score": reward,
                    "step": count // samples_a_step + 1,
                }
                file.write(json.dumps(row) + "\n")
                count += 1
    return count, sum(rewards) / len(rewards)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megabytes", type=int, default=1000)
    parser.add_argument("--samples-a-step", type=int, default=256)
    args, board = parser.parse_args(), Scoreboard()
    with tempfile.TemporaryDirectory() as folder:
        dump, output = Path(folder, "rollouts.jsonl"), Path(folder, "out")
        count, last_reward = write_dump(dump, args.megabytes, args.samples_a_step)
        plain = measure([sys.executable, "-c", _DECODE, dump], output)
        ours = measure([*ROLLWATCH, "report", "--json", dump], output)
        (run,) = json.loads(output.read_bytes())["runs"]
    if (run["answers"]["samples"], run["signals"]["reward"]["last"]) != (count, last_reward):
        raise SystemExit("the counts are not exact")
    ratio = ours.cpu_seconds / plain.cpu_seconds
    board.row(
        f"report --json, {count:,} samples, {run['answers']['kept']:,} kept", str(ours), "200 MB", ours.megabytes < 200
    )
    board.row("  json.loads of each line", f"{plain}: we take {ratio:.2f} x the CPU", "3 x", ratio <= 3)
    return int(board.misses > 0)


if __name__ == "__main__":
    sys.exit(main())
