"""TRL and transformers on the same work as ours.

They use float32 and fused AdamW, with no recomputation, logging or saving.
"""

import tempfile
import time
from statistics import fmean
from typing import Any

import torch
import transformers
import trl
from datasets import Dataset

from benchmarks import workloads


class Clock(transformers.TrainerCallback):
    """Times each step, with any sampling."""

    def __init__(self) -> None:
        self.seconds: list[float] = []

    def on_step_begin(self, *arguments: Any, **details: Any) -> None:
        self._start = time.perf_counter()

    def on_step_end(self, *arguments: Any, **details: Any) -> None:
        self.seconds.append(time.perf_counter() - self._start)


def load(model: str) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)


def trainer_arguments(micro_batch: int, rows: int) -> dict[str, Any]:
    return {
        "output_dir": tempfile.gettempdir(),
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": rows // micro_batch,
        "max_steps": workloads.BATCHES,
        "learning_rate": workloads.LEARNING_RATE,
        "lr_scheduler_type": "constant",
        "optim": "adamw_torch_fused",
        "gradient_checkpointing": False,
        "bf16": False,
        "use_cpu": True,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def _timed(trainer: Any) -> dict[str, Any]:
    clock = Clock()
    trainer.add_callback(clock)
    trainer.train()
    norms = [line["grad_norm"] for line in trainer.state.log_history if "grad_norm" in line]
    return {"seconds": fmean(clock.seconds[1:]), "check": norms, "version": trl.__version__}


def grpo(model: str, micro_batch: int) -> dict[str, Any]:
    """Time TRL's GRPO updates. The workload's episodes are replayed, so nothing is sampled."""
    batches = workloads.grpo_batches()

    def replay(prompts: list[str], trainer: Any) -> dict[str, Any]:
        batch = batches[trainer.state.global_step]
        cut = workloads.PROMPT
        return {
            "prompt_ids": [sequence["ids"][:cut] for sequence in batch],
            "completion_ids": [sequence["ids"][cut:] for sequence in batch],
            "env_mask": [sequence["mask"][cut:] for sequence in batch],
            "logprobs": [[0.0] * len(sequence["ids"][cut:]) for sequence in batch],
            "given": [sequence["reward"] for sequence in batch],
        }

    def reward(given: list[float], **columns: Any) -> list[float]:
        return given

    settings = trl.GRPOConfig(
        **trainer_arguments(micro_batch, 8),
        num_generations=8,
        loss_type="grpo",
        scale_rewards="none",
    )
    prompts = Dataset.from_dict({"prompt": ["?"] * len(batches)})
    network = load(model)
    trainer = trl.GRPOTrainer(network, reward, settings, train_dataset=prompts, rollout_func=replay)
    return _timed(trainer)


def sft(model: str, micro_batch: int, packed: bool = False) -> dict[str, Any]:
    """Time TRL's SFT updates. If `packed`, each micro-batch is laid end to end in one row.

    TRL's own `packing` is not used, since it would also regroup the updates.
    """
    rows = []
    for batch in workloads.sft_batches():
        for sequence in batch:
            pairs = zip(sequence["ids"], sequence["mask"], strict=True)
            labels = [token if sampled else -100 for token, sampled in pairs]
            rows.append({"input_ids": sequence["ids"], "labels": labels})
    settings = trl.SFTConfig(
        **trainer_arguments(micro_batch, 8),
        max_length=None,
        padding_free=packed,
        train_sampling_strategy="sequential",
    )
    return _timed(trl.SFTTrainer(load(model), settings, train_dataset=Dataset.from_list(rows)))


def rollout(model: str, keep_cache: bool) -> dict[str, Any]:
    """Time `generate` on the workload's episodes, in one batch.

    With `keep_cache`, keys and values are carried from turn to turn, and the tokens that a row
    generated past its own count are masked out.
    """
    network = load(model)
    episodes = workloads.rollout_episodes()

    def left_padded(rows: list[list[int]]) -> torch.Tensor:
        return torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], True, 0, "left")

    def play_all(**sampling: Any) -> list[list[int]]:
        tokens: list[list[int]] = [[] for _ in episodes]
        ids = mask = torch.zeros(len(episodes), 0, dtype=torch.long)
        cache = None
        for turn in range(3):
            texts = [episode["inputs"][turn] for episode in episodes]
            counts = [episode["new_tokens"][turn] for episode in episodes]
            tokens = [so_far + text for so_far, text in zip(tokens, texts, strict=True)]
            if not keep_cache:
                ids = ids[:, :0]
                mask = mask[:, :0]
                cache = None
                texts = tokens
            ids = torch.cat([ids, left_padded(texts)], 1)
            mask = torch.cat([mask, left_padded([[1] * len(text) for text in texts])], 1)
            out = network.generate(
                ids,
                attention_mask=mask,
                past_key_values=cache,
                max_new_tokens=max(counts),
                eos_token_id=None,
                return_dict_in_generate=True,
                **sampling,
            )
            for row, count in enumerate(counts):
                tokens[row] += out.sequences[row, ids.shape[1] :][:count].tolist()
            mask = torch.cat([mask, torch.arange(max(counts)) < torch.tensor(counts)[:, None]], 1)
            ids = out.sequences
            cache = out.past_key_values
        return tokens

    greedy = play_all(do_sample=False)
    start = time.perf_counter()
    play_all(do_sample=True, temperature=1.0, top_k=0)
    return {
        "seconds": time.perf_counter() - start,
        "check": greedy,
        "version": transformers.__version__,
    }


def matmul_peak() -> dict[str, Any]:
    """torch's best rate for a float32 product on this machine."""
    return workloads.matmul_peak(lambda size: torch.ones(size, size), torch.matmul)


def write_qwen3(folder: str) -> dict[str, Any]:
    """A random Qwen3 of SmolLM2-135M's size, since Tunix has no Llama of this shape to load."""
    torch.manual_seed(0)
    sizes = {
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_hidden_layers": 30,
        "vocab_size": 49152,
    }
    heads = {"num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 64}
    config = transformers.Qwen3Config(**sizes, **heads, tie_word_embeddings=True, rope_theta=1e6)
    transformers.Qwen3ForCausalLM(config).save_pretrained(folder)
    return {}


if __name__ == "__main__":
    workloads.serve(
        {
            "grpo": grpo,
            "sft": sft,
            "rollout": rollout,
            "peak": matmul_peak,
            "write_qwen3": write_qwen3,
        }
    )
