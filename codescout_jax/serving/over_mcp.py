"""The tool `locate`, over MCP on standard input and output."""

import asyncio
from dataclasses import asdict
from importlib.metadata import version
from typing import Annotated

from mcp.server import MCPServer
from mcp.types import CallToolResult, TextContent, ToolAnnotations
from pydantic import Field

from codescout_jax.errors import CodeScoutError
from codescout_jax.serving.answers import NO_ANSWER, describe
from codescout_jax.serving.scout import CommandScout
from sandboxes.errors import SandboxError

_DESCRIPTION = (
    "Find the code that an issue or a question is about, in {folders}. It searches the files as "
    "they are now, and answers with path:start-end and a name for each place. Read the code "
    "before you rely on it."
)
_Query = Annotated[str, Field(description="An issue's whole text, or a plain question.")]
_Repo = Annotated[str, Field(description="Which of the folders to search.")]


def serve(scout: CommandScout) -> None:
    """Until standard input ends."""

    async def locate_in(query: _Query, repo: _Repo) -> CallToolResult:
        try:
            answer = await asyncio.to_thread(scout.locate, query, repo)
        except (CodeScoutError, SandboxError, OSError) as error:
            return CallToolResult(content=[TextContent(text=str(error))], is_error=True)
        text = "\n".join(map(describe, answer.locations)) or NO_ANSWER[answer.ending]
        return CallToolResult(content=[TextContent(text=text)], structured_content=asdict(answer))

    async def locate(query: _Query) -> CallToolResult:
        return await locate_in(query, str(scout.folders[0]))

    server = MCPServer("codescout", version=version("codescout-jax"), log_level="WARNING")
    server.add_tool(
        locate if len(scout.folders) == 1 else locate_in,
        name="locate",
        description=_DESCRIPTION.format(folders=" or ".join(map(str, scout.folders))),
        annotations=ToolAnnotations(read_only_hint=True, open_world_hint=False),
    )
    server.run("stdio")
