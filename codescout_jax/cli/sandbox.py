"""`codescout sandbox`: see what the agent would see."""

import shlex

import click


@click.command("sandbox")
@click.option(
    "--tasks",
    "source",
    required=True,
    metavar="F",
    help="A parquet or JSON Lines file, or a hub data set.",
)
@click.option("--id", "instance_id", required=True, metavar="ID", help="The task's instance_id.")
@click.option(
    "--repos", metavar="SRC", help="A URL pattern or a folder of repositories.  [default: GitHub]"
)
@click.option(
    "--isolation",
    type=click.Choice(["auto", "bubblewrap", "container", "restricted", "none"]),
    default="auto",
    show_default=True,
    help="`none` runs the command on this machine, as you.",
)
@click.option(
    "--writable",
    is_flag=True,
    help="The repair environment's sandbox, with Python or the task's image.",
)
@click.argument("words", nargs=-1, required=True, metavar="-- COMMAND")
def command(
    source: str,
    instance_id: str,
    repos: str | None,
    isolation: str,
    writable: bool,
    words: tuple[str, ...],
) -> None:
    """Run a shell command as the agent would, and print what it would see.

    Quote COMMAND as one string to use pipes. Its exit code is part of what is printed: this command
    fails only when the task or its sandbox can't be had.
    """
    import asyncio

    from codescout_jax.config.data import RepoSettings
    from codescout_jax.config.sandbox import SandboxSettings
    from codescout_jax.envs.workspace import Workspaces
    from codescout_jax.tasks.read import read_tasks

    tasks = {task.instance_id: task for task in read_tasks(source)}
    if instance_id not in tasks:
        hint = _hint(instance_id, list(tasks))
        raise click.ClickException(f"{source} has no task '{instance_id}'. {hint}")
    repo_settings = RepoSettings(source=repos) if repos else RepoSettings()
    workspaces = Workspaces(repo_settings, SandboxSettings(isolation=isolation))
    workspaces.check()
    line = words[0] if len(words) == 1 else shlex.join(words)

    async def run() -> str:
        async with workspaces.shell(tasks[instance_id], writable=writable) as shell:
            result = await shell.run(line)
            return result.render()

    # Without `color`, click would strip escape codes that the agent sees.
    click.echo(asyncio.run(run()), color=True)


def _hint(wanted: str, known: list[str]) -> str:
    import difflib

    nearest = difflib.get_close_matches(wanted, known, n=1)
    return f"Did you mean '{nearest[0]}'?" if nearest else f"Its ids begin: {', '.join(known[:3])}."
