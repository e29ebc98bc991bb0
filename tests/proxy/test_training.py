"""The proxy in front of the real trainer and the built-in engine."""

import asyncio
import json
import os
import re
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import aiohttp
import pytest

from codescout_jax.config.load import load_config
from codescout_jax.episodes.store import read_groups
from codescout_jax.errors import CodeScoutError
from codescout_jax.training.train import train
from tests.analysis.browser import report_of
from tests.chat.helpers import tiny_chat
from tests.proxy.helpers import HEADERS, KEY, Client, events, report_ids, serving, sync, until, user
from tests.training.helpers import ROOT, Training, read_metrics

HERE = Path(__file__).parent
CLIENTS = ROOT / ".venv-clients" / "bin"


@asynccontextmanager
async def training(run_dir, *overrides):
    environment = os.environ | {"CODESCOUT_PROXY_KEY": KEY, "JAX_NUM_CPU_DEVICES": "1"}
    arguments = f"run_dir={run_dir}", "proxy.port=0", *overrides
    with Training("external_smoke", *arguments, environment=environment) as process:
        try:
            await asyncio.to_thread(
                process.wait_for, lambda: "/v1" in process.output.partition("listening at")[2]
            )
            listening = re.search(r"listening at (\S+)/v1", process.output)
            async with aiohttp.ClientSession(listening[1], headers=HEADERS) as session:
                yield Client(None, None, session), process, listening[1]
        finally:
            process.kill()


@pytest.mark.integration
@sync
async def test_kill_9_loses_nothing_and_trains_nothing_twice(tmp_path):
    overrides = "rollout.context=512", "checkpoint.every=100", "optimizer.lr=0.01"
    async with training(tmp_path, *overrides) as (client, process, _):

        async def stream(number):
            body = {
                "messages": user(f"agent {number}."),
                "stream": True,
                "tags": f"half={number % 2}",
            }
            async with client.session.post("/v1/chat/completions", json=body) as response:
                return [event async for event in events(response)][-1]["id"]

        async def updated():
            return (await client.status())["step"] == 1

        receipts = await asyncio.gather(*map(stream, range(64)))
        for half in (0, 1):
            await client.report(f"a{half}", half, tags=f"half={half}")
        await until(updated)
        await client.attempt("b0", 0)  # these two come from weights that no checkpoint holds
        unreported = (await client.chat("b1"))["id"]
        total = (await client.status())["tokens"]["total"]
    [before] = read_metrics(tmp_path)

    async with training(tmp_path, *overrides) as (client, process, _):
        assert (await client.report("a1", 1, tags="half=1"))[1]["duplicate"]
        assert (await client.report("b1", 1, receipts=[unreported]))[0] == 200
        await asyncio.to_thread(process.finish)

    first, second = read_metrics(tmp_path)
    assert first["train/grad_norm"] == before["train/grad_norm"] > 0
    assert first["tokens/trained"] + second["tokens/trained"] == total
    # The lost weights were rebuilt.
    assert max(first["policy/logprob_gap"], second["policy/logprob_gap"]) < 1e-4
    steps = [read_groups(path) for path in sorted((tmp_path / "episodes").iterdir())]
    assert [report_ids(groups) for groups in steps] == [["a0", "a1"], ["b0", "b1"]]
    trained = [
        pair
        for one in steps[0][0].episodes
        for pair in zip(one.info["receipts"], one.calls, strict=True)
    ]
    assert sorted(receipt for receipt, _ in trained) == sorted(receipts)
    for receipt, call in trained:
        assert f"agent {receipts.index(receipt)}." in tiny_chat().encoder.decode(call.prompt)
    assert not any(
        KEY.encode() in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()
    )


async def run_client(folder, url, *command):
    assert CLIENTS.exists(), "run `make .venv-clients/.installed`"
    environment = {
        "PATH": os.environ["PATH"],
        "HOME": str(folder),
        "OPENAI_API_KEY": KEY,
        "OPENAI_BASE_URL": url,
    }
    environment |= {
        "LITELLM_LOCAL_MODEL_COST_MAP": "True",
        "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    }
    environment |= {
        "MSWEA_CONFIGURED": "true",
        "MSWEA_COST_TRACKING": "ignore_errors",
        "DO_NOT_TRACK": "1",
    }
    pipes = {"stdin": asyncio.subprocess.DEVNULL, "stdout": asyncio.subprocess.PIPE}
    process = await asyncio.create_subprocess_exec(*command, cwd=folder, env=environment, **pipes)
    output = (await process.communicate())[0].decode()
    assert process.returncode == 0, output
    return output


async def run_clients(folder, url):
    mini = (
        CLIENTS / "mini",
        "--yolo",
        "--exit-immediately",
        "--model",
        "openai/policy",
        "--task",
        "Make a file.",
    )
    output, _ = await asyncio.gather(
        run_client(folder, f"{url}/v1", CLIENTS / "python", HERE / "clients" / "libraries.py"),
        run_client(folder, f"{url}/tags/client=mini/v1", *mini),
    )
    seen = json.loads(output.splitlines()[-1])
    assert seen["openai refused"] == seen["litellm refused"] == "context_length_exceeded"
    return seen


@pytest.mark.integration
@sync
async def test_real_clients_reach_a_weight_update(tmp_path):
    async with training(tmp_path / "run", "steps=1", "rollout.group_size=3") as (
        client,
        process,
        url,
    ):
        seen = await run_clients(tmp_path, url)
        total = (await client.status())["tokens"]["total"]
        filed = [
            await client.report("openai", 0, receipts=[answer["id"] for answer in seen["openai"]]),
            await client.report("litellm", 1, tags="client=litellm"),
            await client.report("mini", 3, tags="client=mini"),
        ]
        # mini gives up on a random model after three tries.
        assert [body["calls"] for _, body in filed] == [2, 2, 3]
        await asyncio.to_thread(process.finish)
    [line] = read_metrics(tmp_path / "run")
    assert (line["tokens/trained"], line["train/skipped"]) == (total, 0)
    assert line["train/grad_norm"] > 0
    assert line["policy/logprob_gap"] < 1e-4
    await asyncio.to_thread(check_report, tmp_path / "run")


def check_report(run_dir):
    """In a browser: each client's episode has its name, all its calls, and its forks marked."""
    with report_of(run_dir) as (run, page):
        (group,) = run.groups(1)
        assert page.locator("#episode-list button").count() == len(group.episodes) == 3
        for episode in group.episodes:
            page.get_by_role("button", name=episode.info["report"]).click()
            sampled = page.locator("pre.trained").all_text_contents()
            assert sampled == [call.text for call in episode.calls]
            rewritten = page.locator(".role", has_text="rewritten")
            assert rewritten.count() == episode.stats["proxy/forks"] > 0
            first_prompt, *rest, outcome = page.locator("pre.context").all_text_contents()
            assert first_prompt == tiny_chat().encoder.decode(episode.calls[0].prompt)
            assert len(rest) == len(sampled) - 1 and all(rest)
            assert json.loads(outcome)["receipts"] == episode.info["receipts"]


@pytest.mark.integration
@sync
async def test_the_openai_client_sends_odd_histories_and_the_older_form(tmp_path):
    call = '<tool_call>\n{"name": "bash", "arguments": {"command": "ls"}}\n</tool_call>'
    async with serving(tmp_path, "rollout.max_new_tokens=200", script=lambda _: call) as client:
        command = (CLIENTS / "python", HERE / "clients" / "odd_requests.py")
        output = await run_client(tmp_path, f"{client.proxy.server.url}/v1", *command)
        prompt = client.engine.chat.encoder.decode(client.engine.requests[0].prompt)
    function = {"name": "bash", "arguments": '{"command": "ls"}'}
    assert json.loads(output) == dict.fromkeys(("tools", "functions", "streamed"), function)
    for text in ("List the files.", "I can't.", "cut off"):
        assert text in prompt


@pytest.mark.integration
@sync
async def test_real_clients_read_tool_calls(tmp_path):
    def script(prompt):
        command = (
            "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT" if "touch made" in prompt else "touch made"
        )
        call = json.dumps({"name": "bash", "arguments": {"command": command}})
        return f"Next.\n<tool_call>\n{call}\n</tool_call>"

    async with serving(tmp_path, "rollout.max_new_tokens=200", script=script) as client:
        seen = await run_clients(tmp_path, client.proxy.server.url)
        for answer in (*seen["openai"], *seen["litellm"]):
            assert answer["calls"] == [{"command": "touch made"}]
        assert (tmp_path / "made").exists()
        await client.report("mini", tags="client=mini")
        await client.report("litellm", receipts=[answer["id"] for answer in seen["litellm"]])
        mini = (await client.step(0))[0].episodes[0]
        assert (len(mini.calls), mini.stats["proxy/forks"]) == (2, 0)


@pytest.mark.integration
@pytest.mark.parametrize("frozen", [False, True])
def test_a_launched_agent_is_trained_unless_the_policy_is_frozen(tmp_path, frozen):
    tasks = tmp_path / "tasks.jsonl"
    tasks.write_text('{"instance_id": "t", "problem_statement": "Say hello."}\n')
    agent = [sys.executable, "-S", str(HERE / "agent.py")]
    grader = ["sh", "-c", "cksum | cut -d ' ' -f 1"]
    overrides = [
        f"env.agent={json.dumps(agent)}",
        f"env.grader={json.dumps(grader)}",
        f"env.frozen={frozen}",
    ]
    overrides += [
        f"run_dir={tmp_path / 'run'}",
        f"data.train={tasks}",
        f"data.validation={tasks}",
        "proxy.port=0",
    ]
    overrides += ["rollout.context=256", "loss.advantage=standardized", "loss.kl=0.1"]
    lines = train(load_config("external_smoke", overrides)).lines
    assert [(line["stage"], line["step"]) for line in lines] == [
        ("eval", 0),
        ("rl", 1),
        ("rl", 2),
        ("eval", 2),
    ]
    for line in lines[1:3]:
        assert (
            line["tokens/dropped/frozen" if frozen else "tokens/trained"]
            == line["tokens/sampled"]
            > 0
        )
        assert (line["train/skipped"], line["reward/max"] > 0) == (frozen, True)


@sync
async def test_a_port_in_use_is_found_before_the_model_loads(tmp_path):
    async with serving(tmp_path / "other") as client:
        port = client.proxy.server.url.rpartition(":")[2]
        with pytest.raises(CodeScoutError, match="can't listen.*proxy.port"):
            train(
                load_config("external_smoke", [f"run_dir={tmp_path / 'run'}", f"proxy.port={port}"])
            )
