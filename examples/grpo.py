"""Teaches a small model to answer sums rightly and briefly: TRL's GRPO on pelton's rollouts.

The engine lives in the trainer's process. It takes the new weights before each round, and lends
the trainer its KV pool's memory in between.
"""

import argparse
import random
import re
import tempfile
from statistics import fmean
from typing import Any

from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from pelton_engine.engine import Engine, SamplingParams
from pelton_engine.options import EngineOptions

Chat = list[dict[str, str]]


class Rollouts:
    """TRL's `rollout_func`. It is given each prompt once for each of its completions."""

    def __init__(self, options: EngineOptions, seed: int) -> None:
        self.engine = Engine(options)
        self.engine.sleep()
        self._seeds = random.Random(seed)

    def __call__(self, chats: list[Chat], trainer: GRPOTrainer) -> dict[str, Any]:
        prompts = trainer.processing_class.apply_chat_template(
            chats, add_generation_prompt=True, return_dict=False
        )
        params = [
            SamplingParams(
                max_tokens=trainer.args.max_completion_length,
                temperature=trainer.args.temperature,
                top_k=0,  # the checkpoint's defaults would be another policy than the trainer's
                top_p=1,
                repetition_penalty=1,
                seed=self._seeds.getrandbits(63),
                logprobs=0,
                logprobs_after_temperature=True,
            )
            for _ in prompts
        ]
        self.engine.update_weights(trainer.model.named_parameters())
        self.engine.wake()
        completions = self.engine.generate(prompts, params)
        self.engine.sleep()
        return {
            "prompt_ids": prompts,
            "completion_ids": [each.token_ids for each in completions],
            "logprobs": [[entry.logprob for entry in each.logprobs] for each in completions],
        }


def sums() -> Dataset:
    return Dataset.from_list(
        [
            {"prompt": [{"role": "user", "content": f"What is {a} + {b}?"}], "answer": str(a + b)}
            for a in range(1, 10)
            for b in range(1, 10)
        ]
    )


def reward(completions: list[Chat], answer: list[str], **_: Any) -> list[float]:
    """Half for ending on the right number, and half for saying little else."""
    texts = [reply["content"] for [reply] in completions]
    return [
        (re.findall(r"\d+", text)[-1:] == [right]) / 2 + min(1, len(right) / max(1, len(text))) / 2
        for text, right in zip(texts, answer, strict=True)
    ]


def make_trainer(model: str, steps: int, output: str) -> GRPOTrainer:
    config = GRPOConfig(
        output,
        max_steps=steps,
        per_device_train_batch_size=16,
        num_generations=8,
        max_completion_length=12,
        temperature=0.8,
        learning_rate=1e-5,
        lr_scheduler_type="constant",
        use_cpu=True,
        bf16=False,
        activation_checkpointing=False,
        model_init_kwargs={"dtype": "float32"},
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    options = EngineOptions(model, device="cpu", dtype="float32", kv_cache_tokens=2048)
    rollouts = Rollouts(options, config.seed)
    return GRPOTrainer(model, reward, config, sums(), rollout_func=rollouts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=12)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as output:
        trainer = make_trainer(args.model, args.steps, output)
        trainer.train()
    rewards = [entry["reward"] for entry in trainer.state.log_history if "reward" in entry]
    count = max(1, len(rewards) // 4)
    first, last = fmean(rewards[:count]), fmean(rewards[-count:])
    print(f"Mean reward: {first:.2f} in the first {count} steps, {last:.2f} in the last {count}")


if __name__ == "__main__":
    main()
