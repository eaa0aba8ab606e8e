"""A real GRPO run of a tiny random model on one CPU thread, whose reward function dies. `live_trl.py` starts it.

python benchmarks/trl_job.py OUTPUT_DIR tensorboard|callback DEATH_STEP

It prints only the time at which each step began to be scored.
"""

import sys
import time
from typing import Any

import torch
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast, PrinterCallback, Qwen2Config, Qwen2ForCausalLM, set_seed
from trl import GRPOConfig, GRPOTrainer

import rollwatch

WORDS = ["<pad>", "<eos>", *(f"{letter}{digit}" for letter in "abcdef" for digit in range(10))]
STEPS_AFTER_DEATH = 20


def main(output_dir: str, record_with: str, death_step: int) -> None:
    def accuracy(completions: list[str], trainer_state: Any, **_: Any) -> list[float]:
        step = trainer_state.global_step + 1
        print("scoring", step, time.time(), flush=True)
        if step >= death_step:  # as when a grader is down, and its errors are swallowed
            return [0.0] * len(completions)
        return [sum(word[0] in "abc" for word in text.split()) / max(len(text.split()), 1) for text in completions]

    torch.set_num_threads(1)
    set_seed(0)
    words = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, unk_token="<pad>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2}
    trainer = GRPOTrainer(
        model=Qwen2ForCausalLM(Qwen2Config(vocab_size=len(WORDS), num_hidden_layers=2, eos_token_id=1, **shape)),
        processing_class=PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<eos>"),
        reward_funcs=accuracy,
        train_dataset=Dataset.from_dict(
            {"prompt": [f"{first} {second}" for first in WORDS[2:] for second in WORDS[2:]]}
        ),
        callbacks=[rollwatch.Callback()] if record_with == "callback" else [],
        args=GRPOConfig(
            output_dir,
            report_to="tensorboard" if record_with == "tensorboard" else "none",
            max_steps=death_step + STEPS_AFTER_DEATH,
            logging_steps=1,
            save_steps=10,
            save_total_limit=2,
            learning_rate=1e-3,
            per_device_train_batch_size=16,
            num_generations=4,
            max_completion_length=192,
            log_completions=True,
            disable_tqdm=True,
            use_cpu=True,
            bf16=False,
        ),
    )
    trainer.remove_callback(PrinterCallback)
    trainer.train()


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
