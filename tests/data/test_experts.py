"""Qwen3-MoE through the learner, against transformers."""

import numpy as np
import pytest
from safetensors.numpy import load_file

from codescout_jax.episodes.records import Call, Episode
from codescout_jax.learning.learner import Learner
from codescout_jax.learning.step import Method
from codescout_jax.learning.updates import imitation_update
from codescout_jax.models.save import hf_tensors
from tests.data.helpers import recipe
from tests.models.helpers import load, mesh_of, save_reference
from tests.training.helpers import compute_of, packed_for

PROMPT = 3
# The last row sends every token to the same two experts, which a layer with a capacity would drop.
ROWS = [
    *(np.random.default_rng(length).integers(0, 256, length) for length in (9, 120, 70, 100)),
    np.full(128, 65),
]


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    import torch

    folder = tmp_path_factory.mktemp("experts")
    model, logprobs = save_reference(folder / "base", "qwen3_moe"), []
    for row in map(torch.tensor, ROWS):
        logits = model(row[None]).logits[0, PROMPT - 1 : -1]
        logprobs.append(logits.log_softmax(-1).gather(1, row[PROMPT:, None])[:, 0])
    (-torch.cat(logprobs).mean()).backward()
    # Saved as weights, the gradients get the checkpoint's names, one an expert.
    for weight in model.parameters():
        weight.data = weight.grad
    model.save_pretrained(folder / "gradients")
    return (
        folder / "base",
        [own.detach().numpy() for own in logprobs],
        load_file(folder / "gradients/model.safetensors"),
    )


@pytest.mark.parametrize("sizes", [{}, {"fsdp": 2, "tensor": 4}], ids=["1 device", "8 devices"])
def test_log_probabilities_and_gradients_match_transformers(reference, tmp_path, sizes):
    folder, logprobs, gradients = reference
    config, mesh = recipe(tmp_path, "unused", f"model.path={folder}"), mesh_of(**sizes)
    model = load(folder, mesh)
    learner = Learner(compute_of(config, model, mesh), model, Method.sft(config.sft.optimizer))
    stack = learner.trained["layers.mlp.experts.up_proj.weight"]
    assert stack.addressable_shards[0].data.shape[1] == 8 // sizes.get("tensor", 1)

    rows = [row.astype(np.int32) for row in ROWS]
    packed = packed_for(
        learner,
        imitation_update([Episode("", [Call.demonstration(r[:PROMPT], r[PROMPT:])]) for r in rows]),
    )
    ours, targets = learner.logprobs(packed.forest), packed.forest.targets
    for index, expected in enumerate(logprobs):
        np.testing.assert_allclose(
            ours[(targets.episode == index) & (targets.place >= 0)], expected, atol=1e-4
        )
    found = dict(hf_tensors(learner.model.with_weights(learner.gradient(packed)[0]), "float32"))
    assert found.keys() == gradients.keys()
    for name, expected in gradients.items():
        np.testing.assert_allclose(
            found[name], expected, atol=1e-4 * np.abs(expected).max(), err_msg=name
        )
