"""Anthropic's Messages and OpenAI's Responses, with their own clients and their makers' agents."""

import asyncio
import json
import os
import sys

import pytest

from codescout_jax.chat.template import Chat
from codescout_jax.episodes.forest import RowBudget, pack
from codescout_jax.proxy.apis.messages import MessagesExchange
from codescout_jax.proxy.apis.responses import ResponsesExchange
from tests.chat.helpers import xml_call
from tests.proxy.helpers import KEY, events, serving, sync, user
from tests.proxy.test_history import shown, tokenizer_with
from tests.proxy.test_training import CLIENTS, HERE, run_client, training
from tests.sandboxes.helpers import commit
from tests.training.helpers import ROOT, read_metrics

AGENTS = ROOT / ".venv-agents" / "node_modules" / ".bin"
ROOMY = ("rollout.max_new_tokens=400", "rollout.context=32768")


def hermes(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


@pytest.mark.integration
@sync
async def test_the_official_clients_hold_a_conversation_that_is_one_chain(tmp_path, shared_data):
    def script(prompt):
        said = "It is a.py." if "a.py" in prompt else f"Looking.\n{hermes('bash', command='ls')}"
        return f"<think>\nHmm é.\n</think>\n\n{said}"

    chat = Chat(tokenizer_with(shared_data, "Qwen3-4B"))
    async with serving(
        tmp_path, *ROOMY, "rollout.group_size=4", script=script, chat=chat
    ) as client:
        command = (CLIENTS / "python", HERE / "clients" / "other_apis.py")
        output = await run_client(tmp_path, f"{client.proxy.server.url}/v1", *command)
        for name, receipts in json.loads(output).items():
            assert (await client.report(name, receipts=receipts))[0] == 200
        (group,) = await client.step(0)
    assert [(len(own.calls), own.stats["proxy/forks"]) for own in group.episodes] == [(2, 0)] * 4


async def run_agent(agent, folder, url, prompt="Make a file.", *options, check=True):
    """With its telemetry and updates off. Any call but to loopback would meet a closed port."""
    assert AGENTS.exists(), "run `make .venv-agents/.installed`"
    home = folder / f"home-{agent}"
    home.mkdir(exist_ok=True)
    environment = {"PATH": os.environ["PATH"], "HOME": str(home), "NO_PROXY": "127.0.0.1"}
    environment |= dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY"), "http://127.0.0.1:1")
    if agent == "claude":
        off = (
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC",
            "DISABLE_TELEMETRY",
            "DISABLE_AUTOUPDATER",
        )
        environment |= dict.fromkeys(off, "1")
        environment |= {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_API_KEY": KEY}
        command = ["--print", prompt, "--model=policy", "--tools=Bash"]
        command += ["--allowedTools=Bash(touch made-*),mcp__scout__locate", *options]
    else:
        environment |= {"OPENAI_API_KEY": KEY}
        provider = f'{{name="codescout", base_url="{url}/v1", env_key="OPENAI_API_KEY"}}'
        settings = [f"model_providers.codescout={provider}", "model_provider=codescout"]
        settings += ["analytics.enabled=false", "check_for_update_on_startup=false"]
        settings += ["features.plugins=false", "features.apps=false", "web_search=disabled"]
        command = ["exec", "--skip-git-repo-check", "--sandbox=workspace-write", "--model=policy"]
        command += [*(f"--config={setting}" for setting in settings), *options, prompt]
    process = await asyncio.create_subprocess_exec(
        AGENTS / agent,
        *command,
        cwd=folder,
        env=environment,
        stdin=asyncio.subprocess.DEVNULL,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
    )
    output = (await process.communicate())[0].decode()
    assert process.returncode == 0 or not check, output
    return output


@pytest.mark.integration
@sync
async def test_claude_code_and_codex_use_a_tool_and_every_token_is_a_target(tmp_path, shared_data):
    def script(prompt):
        if "<tool_response>" in prompt:
            return "Done.\n</think>\n\nThe file is there."
        call = xml_call("Bash", command="touch made-by-claude")
        if '"exec_command"' in prompt:
            call = xml_call("exec_command", cmd="touch made-by-codex")
        return f"I should.\n</think>\n\nMaking it.\n\n{call}"

    chat = Chat(tokenizer_with(shared_data, "qwen3_5_think.jinja"))
    async with serving(tmp_path / "run", *ROOMY, script=script, chat=chat) as client:
        for agent in ("claude", "codex"):
            output = await run_agent(agent, tmp_path, f"{client.proxy.server.url}/tags/{agent}")
            assert "The file is there." in output and (tmp_path / f"made-by-{agent}").exists(), (
                output
            )
            await client.report(agent, tags=agent)
        (group,) = await client.step(0)
        status = await client.status()
    print(status["ignored_settings"])
    assert [(len(own.calls), own.stats["proxy/forks"]) for own in group.episodes] == [(2, 0)] * 2
    forest, _ = pack(group.episodes, [RowBudget(32768, 32768)])
    assert (
        (forest.targets.place >= 0).sum()
        == status["tokens"]["total"]
        == status["tokens"]["trained"]
    )


@pytest.mark.integration
@sync
async def test_both_agents_know_a_full_context_when_they_meet_one(tmp_path):
    async with serving(tmp_path / "run", "rollout.context=512") as client:
        url = client.proxy.server.url
        assert "Prompt is too long" in await run_agent("claude", tmp_path, url, check=False)
        assert "ran out of room" in await run_agent("codex", tmp_path, url, check=False)


@pytest.mark.integration
@sync
async def test_both_agents_call_the_scout_as_the_docs_set_it_up(tmp_path, shared_data):
    commit(tmp_path / "code", {"net.py": "def open_socket():\n    pass\n"})
    arguments = ["-m", "codescout_jax", "serve", "--model", "bm25", "--repo", f"{tmp_path}/code"]
    server = {"command": sys.executable, "args": arguments}
    options = {
        "claude": [f"--mcp-config={json.dumps({'mcpServers': {'scout': server}})}"],
        "codex": [
            f"--config=mcp_servers.scout.{key}={json.dumps(own)}" for key, own in server.items()
        ],
    }
    options["codex"].append("--config=mcp_servers.scout.required=true")

    def script(prompt):
        if "<tool_response>" in prompt:
            return prompt.rpartition("<tool_response>")[2].partition("</tool_response>")[0].strip()
        is_codex = '"exec_command"' in prompt
        return hermes("mcp__scout.locate" if is_codex else "mcp__scout__locate", query="socket")

    chat = Chat(tokenizer_with(shared_data, "Qwen3-4B-Instruct-2507"))
    async with serving(tmp_path / "run", *ROOMY, script=script, chat=chat) as client:
        for agent, own in options.items():
            output = await run_agent(agent, tmp_path, client.proxy.server.url, "Where?", *own)
            assert "open_socket" in output, output


@pytest.mark.integration
@sync
async def test_calls_of_both_apis_reach_a_weight_update(tmp_path):
    async with training(tmp_path, "steps=1", "rollout.context=512") as (client, process, _):
        bodies = {
            "messages": {"messages": user("hi"), "max_tokens": 9},
            "responses": {"input": "hi"},
        }
        for score, (route, body) in enumerate(bodies.items()):
            _, whole = await client.post(f"/v1/{route}", body)
            async with client.session.post(f"/v1/{route}", json=body | {"stream": True}) as reply:
                first, *_ = [event async for event in events(reply)]
            receipts = [whole["id"], (first.get("message") or first["response"])["id"]]
            total = (await client.status())["tokens"]["total"]
            await client.report(route, score, receipts=receipts)
        await asyncio.to_thread(process.finish)
    [line] = read_metrics(tmp_path)
    assert line["tokens/trained"] == total and line["policy/logprob_gap"] < 1e-4


@pytest.mark.parametrize("template", ["Qwen3-4B", "qwen3_6.jinja"])
def test_one_conversation_gives_one_prompt_in_all_three_apis(shared_data, template):
    """Its results come back out of order, and a system message comes late."""
    chat = Chat(tokenizer_with(shared_data, template))
    schema = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
    opening, late = (
        [{"role": "system", "content": "Work."}, *user("Go.")],
        {"role": "system", "content": "Hurry."},
    )
    calls = [{"id": own, "function": {"name": "f", "arguments": {"input": own}}} for own in "ab"]
    turn = {
        "role": "assistant",
        "content": "Both.",
        "reasoning_content": "Hmm.",
        "tool_calls": calls,
    }
    results = [{"role": "tool", "content": own.upper()} for own in "ab"]
    tools = [
        {"type": "function", "function": {"name": "f", "description": "F.", "parameters": schema}}
    ]
    expected = shown(chat, [*opening, turn, *results, late], tools=tools)
    assert "Hurry." in expected

    blocks = [{"type": "thinking", "thinking": "Hmm."}, {"type": "text", "text": "Both."}]
    blocks += [
        {"type": "tool_use", "id": own, "name": "f", "input": {"input": own}} for own in "ab"
    ]
    answers = [{"type": "tool_result", "tool_use_id": own, "content": own.upper()} for own in "ba"]
    messages = {
        "system": [
            {"type": "text", "text": own} for own in ("x-anthropic-billing-header: 1", "Work.")
        ],
        "messages": [*user("Go."), {"role": "assistant", "content": blocks}, *user(answers), late],
        "tools": [
            {"name": "f", "description": "F.", "input_schema": schema},
            {"name": "web_search"},
        ],
    }
    responses = {
        "instructions": "Work.",
        "input": [
            *user([{"type": "input_text", "text": "Go."}]),
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hmm."}]},
            {"role": "assistant", "content": "Both."},
            {"type": "custom_tool_call", "call_id": "a", "name": "f", "input": "a"},
            {"type": "function_call", "call_id": "b", "name": "f", "arguments": '{"input": "b"}'},
            {"type": "function_call_output", "call_id": "b", "output": "B"},
            {"type": "custom_tool_call_output", "call_id": "a", "output": "A"},
            late | {"role": "developer"},
        ],
        "tools": [{"type": "custom", "name": "f", "description": "F."}, {"type": "web_search"}],
    }
    for asked in (MessagesExchange(messages).request, ResponsesExchange(responses).request):
        assert shown(chat, asked.messages, tools=asked.tools) == expected
        assert "tools: web_search" in asked.ignored


@sync
async def test_what_cant_be_served_is_refused_in_the_apis_own_shape(tmp_path):
    begun = [*user("hi"), {"role": "assistant", "content": "I"}]
    async with serving(tmp_path) as client:
        for route, body, words in [
            ("messages", {"messages": user([{"type": "image", "source": {}}])}, "'image'"),
            ("messages", {"messages": begun}, "last message"),
            ("messages", {"messages": []}, "messages"),
            ("messages", {"messages": user(7)}, "messages.0.content"),
            ("messages", {"messages": user("hi"), "max_tokens": 0}, "max_tokens"),
            ("responses", {"input": user([{"type": "input_image"}])}, "'input_image'"),
            ("responses", {"input": "hi", "previous_response_id": "r"}, "whole conversation"),
            ("responses", {"input": [{"type": "item_reference", "id": "r"}]}, "item_reference"),
            ("responses", {"input": [{"content": "hi"}]}, "role"),
            (
                "responses",
                {"input": "hi", "tools": [{"type": "function", "function": {}}]},
                "`name`",
            ),
        ]:
            status, reply = await client.post(f"/v1/{route}", body)
            assert status == 400 and words in reply["error"]["message"], reply
            assert reply.get("type") == ("error" if route == "messages" else None)
        assert (await client.post("/v1/messages/count_tokens", {"messages": begun}))[0] == 200
        assert (await client.status())["calls"]["total"] == 0


@sync
async def test_a_tool_that_takes_free_text_is_called_with_it(tmp_path):
    call = hermes("apply_patch", input="*** Begin\n")
    async with serving(tmp_path, *ROOMY, script=lambda _: call) as client:
        tools = [{"type": "custom", "name": "apply_patch"}]
        _, reply = await client.post("/v1/responses", {"input": "hi", "tools": tools})
    (item,) = reply["output"]
    assert (item["type"], item["input"]) == ("custom_tool_call", "*** Begin\n")


def test_an_image_that_a_tool_gave_does_not_end_the_session():
    result = {"type": "tool_result", "content": [{"type": "image", "source": {}}]}
    output = {"type": "function_call_output", "output": [{"type": "input_image"}]}
    for exchange in (
        MessagesExchange({"messages": user([result])}),
        ResponsesExchange({"input": [output]}),
    ):
        assert "image left out" in exchange.request.messages[0]["content"]
        assert exchange.request.ignored[0].startswith("tool results: ")
