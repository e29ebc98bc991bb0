import json
import random

import jax
import numpy as np
from click.testing import CliRunner

from codescout_jax.cli.main import main
from codescout_jax.config.load import load_config
from codescout_jax.data.sft_rows import load_sft_rows
from codescout_jax.training.stages import SftStage
from tests.chat.helpers import tiny_chat


def chats(count, seed=0):
    """Rows of one to three turns and very different lengths, each of which thinks."""
    draw = random.Random(seed)

    def words(most):
        return " ".join(draw.choices(["ls", "cat", "rg", "é", "done"], k=draw.randint(1, most)))

    def turn(number):
        answer = f"<think>\n{words(2)}\n</think>\n\n{words(6)}"
        return [
            {"role": "user", "content": f"{number} {words(3)}"},
            {"role": "assistant", "content": answer},
        ]

    return [
        {"messages": [m for _ in range(draw.randint(1, 3)) for m in turn(row)]}
        for row in range(count)
    ]


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def recipe(folder, data, *overrides, name="openthoughts_sft_4b"):
    """A shipped recipe on the tiny model, with whatever mesh the test's devices give."""
    own = [
        f"run_dir={folder / 'run'}",
        f"data.train={data}",
        "model={path: tiny-random}",
        "mesh={}",
        "trainer={}",
    ]
    return load_config(name, [*own, "sft.max_tokens=128", *overrides])


def encoded(folder, data, *overrides):
    return rows_of(recipe(folder, data, *overrides), tiny_chat())


def rows_of(config, chat):
    limit = config.sft_tokens
    return load_sft_rows(config.data, config.sft, chat, max_tokens=limit, scratch=config.run_dir)


def sft_stage(config, rows):
    return SftStage(rows, config.sft, config.sft_tokens, config.seed)


def as_lists(row):
    return [(call.prompt.tolist(), call.sampled.tolist()) for call in row.calls]


def cli(*arguments, succeeds=True):
    result = CliRunner().invoke(
        main, [str(argument) for argument in arguments], catch_exceptions=False
    )
    assert (result.exit_code == 0) == succeeds, result.output
    return result.stdout if succeeds else result.stderr


def from_pretrained(folder):
    import torch
    import transformers

    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values()), report
    return model


def with_random_adapters(model, seed=0):
    draw, weights = np.random.default_rng(seed), model.weights()
    for name, old in weights.items():
        if name.endswith("lora_B"):
            weights[name] = jax.device_put(
                draw.normal(0, 0.1, old.shape).astype(np.float32), old.sharding
            )
    return model.with_weights(weights)
