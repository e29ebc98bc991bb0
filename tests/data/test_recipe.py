"""The OpenThoughts recipe: its schedule, and its losses against Hugging Face's trainer."""

import itertools

import numpy as np
import pytest

from codescout_jax.config.load import load_config
from codescout_jax.errors import CodeScoutError
from codescout_jax.learning.schedule import learning_rate
from codescout_jax.training.train import train
from tests.data.helpers import chats, encoded, recipe, sft_stage, write_jsonl
from tests.models.helpers import save_reference

MAX_TOKENS = 128


def test_a_thousand_rows_make_77_updates_in_file_order(tmp_path):
    rows, _, _ = encoded(tmp_path, write_jsonl(tmp_path / "rows.jsonl", chats(1000)))
    stage = sft_stage(load_config("openthoughts_sft_4b"), rows)
    assert stage.steps == 77
    rates = [
        learning_rate(stage.method.optimizer, update, stage.steps) for update in (0, 1, 8, 42, 76)
    ]
    np.testing.assert_allclose(rates[:4], [0, 5e-6, 4e-5, 2.0455e-5], rtol=1e-4)
    assert rates[4] == pytest.approx(2.07e-8, rel=2e-3)
    for update, lines in (
        (0, range(1, 97)),
        (10, range(961, 1001)),
        (12, range(97, 193)),
        (76, range(961, 1001)),
    ):
        assert [int(row.task_id.split()[-1]) for row in stage.rows_of(update)] == list(lines)


def test_shuffled_epochs_differ_and_each_holds_every_row_once(tmp_path):
    config = recipe(
        tmp_path,
        write_jsonl(tmp_path / "rows.jsonl", chats(10)),
        "sft.shuffle=true",
        "sft.batch_size=4",
    )
    rows, _, _ = encoded(tmp_path, tmp_path / "rows.jsonl")
    seen = [row.task_id for done in range(6) for row in sft_stage(config, rows).rows_of(done)]
    assert sorted(seen[:10]) == sorted(seen[10:]) == sorted(row.task_id for row in rows)
    assert seen[:10] != seen[10:]


def labelled(tokenizer, row):
    """ChatML written out by hand. With a byte tokenizer, pieces encode as the whole does."""
    ids, labels = [], []
    for message in row["messages"]:
        header, body = map(
            tokenizer.encode,
            (f"<|im_start|>{message['role']}\n", message["content"] + "<|im_end|>\n"),
        )
        ids += header + body
        labels += [-100] * len(header) + (
            body if message["role"] == "assistant" else [-100] * len(body)
        )
    return {"input_ids": ids[:MAX_TOKENS], "labels": labels[:MAX_TOKENS]}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    import torch
    import transformers

    torch.set_num_threads(1)  # on a busy machine, threads that wait for each other are far slower
    folder, rows, held = tmp_path_factory.mktemp("parity"), chats(20), chats(7, seed=1)
    model = save_reference(folder / "base", tie_word_embeddings=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "base")
    arguments = transformers.TrainingArguments(
        folder / "theirs",
        per_device_train_batch_size=2,
        gradient_accumulation_steps=3,
        per_device_eval_batch_size=len(held),
        num_train_epochs=7,
        train_sampling_strategy="sequential",
        learning_rate=4e-3,
        lr_scheduler_type="cosine",
        warmup_steps=0.1,
        adam_beta2=0.98,
        adam_epsilon=1e-8,
        weight_decay=0.0,
        max_grad_norm=1e-4,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        use_cpu=True,
        disable_tqdm=True,
    )
    datasets = [[labelled(tokenizer, row) for row in own] for own in (rows, held)]
    trainer = transformers.Trainer(
        model, arguments, transformers.DataCollatorForSeq2Seq(tokenizer), *datasets
    )
    trainer.train()

    overrides = [
        f"model.path={folder / 'base'}",
        "sft.batch_size=6",
        "sft.optimizer.lr=4e-3",
        "export.dtype=float32",
    ]
    overrides.append(f"data.validation={write_jsonl(folder / 'held.jsonl', held)}")
    config = recipe(folder, write_jsonl(folder / "rows.jsonl", rows), *overrides)
    polls = itertools.count()
    assert train(config, lambda: next(polls) == 13).step == 13
    return config, train(config).lines, trainer


def test_each_of_28_updates_matches_the_hugging_face_trainer_across_a_resume(runs):
    _, lines, trainer = runs
    ours = [line for line in lines if line["stage"] == "sft"]
    theirs = [line for line in trainer.state.log_history if "loss" in line]
    assert [line["rows/count"] for line in ours] == [6, 6, 6, 2] * 7
    assert sum(line["rows/cut"] for line in ours) > 7
    assert theirs[-1]["loss"] < 0.7 * theirs[0]["loss"]
    for own, other in (
        ("train/loss", "loss"),
        ("train/grad_norm", "grad_norm"),
        ("train/lr", "learning_rate"),
    ):
        found = np.array([line[own] for line in ours])
        wanted = np.array([line[other] for line in theirs])
        np.testing.assert_allclose(found, wanted, rtol=1e-3)


def test_validation_loss_and_final_weights_match_it_too(runs):
    from safetensors.numpy import load_file

    config, lines, trainer = runs
    validations = [line for line in lines if line["stage"] == "eval"]
    assert [line["step"] for line in validations] == [0, 11, 22, 28]
    assert validations[-1]["validation/loss"] == pytest.approx(
        trainer.evaluate()["eval_loss"], rel=1e-4
    )
    exported = load_file(config.run_dir / "export" / "final" / "model.safetensors")
    for name, weight in trainer.model.named_parameters():
        np.testing.assert_allclose(exported[name], weight.detach(), atol=1e-4, err_msg=name)


def test_a_run_does_not_resume_on_other_rows(runs):
    config = runs[0]
    write_jsonl(config.run_dir.parent / "rows.jsonl", chats(20, seed=5))
    with pytest.raises(CodeScoutError, match="training data has changed"):
        train(config)
