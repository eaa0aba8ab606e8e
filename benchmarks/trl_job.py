"""A real GRPO run of a tiny random model on one CPU thread, whose reward function dies."""

import argparse
import time
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast, PrinterCallback, Qwen2Config, Qwen2ForCausalLM, set_seed
from trl import GRPOConfig, GRPOTrainer

import rollwatch

WORDS = ["<pad>", "<eos>", *(f"{letter}{digit}" for letter in "ab" for digit in range(3))]
GRADER_SECONDS = 0.25  # so that a step is not over in no time
EVERY_STEP = {"logging_steps": 1, "save_steps": 10, "log_completions": True, "disable_tqdm": True}


def main(args: argparse.Namespace) -> None:
    def accuracy(completions: list[str], trainer_state: Any, **_: Any) -> list[float]:
        step = trainer_state.global_step + 1
        time.sleep(GRADER_SECONDS)
        with args.times.open("a") as times:
            print(step, time.time(), file=times)
        if step >= args.death_step:  # as when a grader is down, and its errors are swallowed
            return [0.0] * len(completions)
        return [sum(word[0] == "a" for word in text.split()) / max(len(text.split()), 1) for text in completions]

    if args.record_with == "swanlab":  # the Trainer's callback fails with SwanLab 0.10 unless a run has begun
        import swanlab

        swanlab.init()
    torch.set_num_threads(1)
    set_seed(0)
    words = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, unk_token="<pad>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2}
    trainer = GRPOTrainer(
        model=Qwen2ForCausalLM(Qwen2Config(vocab_size=len(WORDS), num_hidden_layers=1, eos_token_id=1, **shape)),
        processing_class=PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<eos>"),
        reward_funcs=accuracy,
        train_dataset=Dataset.from_dict({"prompt": [f"{word} a0" for word in WORDS[2:]] * 500}),
        callbacks=[rollwatch.Callback()] if args.record_with == "callback" else [],
        args=GRPOConfig(
            args.output_dir,
            report_to="none" if args.record_with in (None, "callback") else args.record_with,
            max_steps=args.steps,
            save_total_limit=2,
            learning_rate=1e-4,
            per_device_train_batch_size=16,
            num_generations=4,
            max_completion_length=20,
            use_cpu=True,
            bf16=False,
            gradient_checkpointing=False,
            **(EVERY_STEP if args.every_step else {"save_steps": 50}),
        ),
    )
    trainer.remove_callback(PrinterCallback)
    trainer.train(resume_from_checkpoint=args.resume)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_dir")
    parser.add_argument("--times", type=Path, required=True, help="gets each step, and when it was scored")
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--death-step", type=int, default=10**9)
    parser.add_argument("--record-with", choices=("tensorboard", "callback", "swanlab", "trackio", "mlflow"))
    parser.add_argument("--every-step", action="store_true", help="log every step, with its completions, and no bar")
    parser.add_argument("--resume", metavar="CHECKPOINT")
    main(parser.parse_args())
