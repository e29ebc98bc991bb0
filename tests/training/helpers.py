import json
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp

from codescout_jax.config.root import Config
from codescout_jax.learning.learner import Learner
from codescout_jax.learning.losses import policy_objective
from codescout_jax.learning.packing import pack_update
from codescout_jax.learning.step import Compute, Method
from tests.models.helpers import load, mesh_of

ROOT = Path(__file__).parents[2]
TEMPERATURE = 0.6


def make_learner(folder, mesh=None, objective=None, **sections):
    values = {
        "run_dir": "unused",
        "model": {"path": str(folder)},
        "rollout": {"context": 128, "max_new_tokens": 16},
    }
    config = Config.model_validate(values | sections)
    mesh = mesh_of(**mesh or {})
    method = Method(objective or policy_objective(config.loss), config.optimizer, TEMPERATURE)
    model = load(folder, mesh)
    return Learner(compute_of(config, model, mesh), model, method), config


def compute_of(config, model, mesh):
    return Compute.choose(mesh, model.config, config.model, config.trainer, config.context)


def packed_for(learner, update):
    return pack_update(update, learner.compute.layout)


def train_on(learner, packed, rate):
    (metrics,) = learner.train([packed], [rate])
    return metrics


class Training(subprocess.Popen):
    """`launch/train.py`. It writes to a file, since a pipe that nobody reads would block it."""

    def __init__(self, config, *overrides, environment=None):
        self.log = tempfile.NamedTemporaryFile("a")  # noqa: SIM115
        command = [
            sys.executable,
            "-X",
            "faulthandler",
            ROOT / "launch" / "train.py",
            "--config",
            config,
            *overrides,
        ]
        super().__init__(command, env=environment, stdout=self.log, stderr=subprocess.STDOUT)

    @property
    def output(self):
        return Path(self.log.name).read_text(errors="replace")

    def wait_for(self, condition):
        while not condition():
            assert self.poll() is None, self.output
            time.sleep(0.005)

    def finish(self, code=0):
        try:
            self.wait(timeout=500)
        except subprocess.TimeoutExpired:
            self.send_signal(signal.SIGABRT)  # prints where every thread stands
        assert self.wait() == code, self.output
        assert "Traceback" not in self.output
        return self.output


def read_metrics(run_dir):
    path = Path(run_dir) / "metrics.jsonl"
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def without_timings(lines):
    return [
        {name: value for name, value in line.items() if not name.startswith(("time/", "speed/"))}
        for line in lines
    ]


def saved_weights(run_dir, step):
    """Read by Orbax alone."""
    folder, reader = Path(run_dir) / "checkpoints" / str(step) / "weights", ocp.PyTreeCheckpointer()
    as_numpy = jax.tree.map(
        lambda _: ocp.RestoreArgs(restore_type=np.ndarray),
        reader.metadata(folder).item_metadata.tree,
    )
    return reader.restore(folder, restore_args=as_numpy)
