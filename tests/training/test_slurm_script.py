"""The script's own logic, with stand-ins for Slurm's commands and the trainer."""

import os
import signal
import subprocess
import time

import pytest

from tests.training.helpers import ROOT

STAND_INS = {
    "srun": 'while [[ $1 == --* ]]; do shift; done; SLURM_PROCID=1 exec "$@"',
    "scontrol": 'if [ "$1" = show ]; then printf "first\\nsecond\\n"; else echo "$@" >requeued; fi',
    "scancel": "kill -TERM $(cat pid)",
    "trainer": """printf '%s\\n' $JAX_COORDINATOR_ADDRESS $JAX_NUM_PROCESSES $JAX_PROCESS_ID \
        "$@" >seen
        trap 'sleep 0.2; touch saved; exit 143' TERM; trap 'exit 0' USR2
        echo $$ >pid.new; mv pid.new pid
        for _ in $(seq 600); do sleep 0.05; done; exit 1""",
}


@pytest.mark.parametrize("event", ["time limit", "pre-emption", "finished"])
def test_it_waits_for_the_save_and_requeues_only_at_the_time_limit(tmp_path, event):
    for name, body in STAND_INS.items():
        (tmp_path / name).write_text(f"#!/usr/bin/env bash\n{body}\n")
        (tmp_path / name).chmod(0o755)
    slurm = {
        "SLURM_JOB_NUM_NODES": "2",
        "SLURM_JOB_NODELIST": "n[1-2]",
        "SLURM_JOB_ID": "42",
        "PYTHON": "trainer",
    }
    job = subprocess.Popen(
        ["bash", ROOT / "launch" / "train.sbatch", "run_dir=a b;$c"],
        cwd=tmp_path,
        env=os.environ | slurm | {"PATH": f"{tmp_path}:{os.environ['PATH']}"},
    )
    while not (tmp_path / "pid").exists():
        assert job.poll() is None
        time.sleep(0.05)
    trainer = int((tmp_path / "pid").read_text())
    if event == "finished":
        os.kill(trainer, signal.SIGUSR2)
    elif event == "pre-emption":
        os.kill(trainer, signal.SIGTERM)
        job.terminate()
    else:
        job.send_signal(signal.SIGUSR1)

    assert job.wait(30) == (0 if event == "finished" else 143)
    assert (tmp_path / "saved").exists() == (event != "finished")
    assert (tmp_path / "requeued").exists() == (event == "time limit")
    assert (tmp_path / "seen").read_text().splitlines() == [
        "first:20042",
        "2",
        "1",
        "launch/train.py",
        "run_dir=a b;$c",
    ]
