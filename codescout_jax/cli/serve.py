"""`codescout serve`."""

import os
import signal
import sys
import threading

import click


@click.command()
@click.option(
    "--model", required=True, help="A hub name, a model's folder, a run's folder, or bm25."
)
@click.option(
    "--repo",
    "repos",
    required=True,
    multiple=True,
    metavar="DIR",
    help="The code to search, as it is at each question. It is only read. May be repeated.",
)
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    help="Serve HTTP on this port, in place of MCP. 0 takes a free one.",
)
@click.option("--host", help="With --port, the address to listen on. By default, 127.0.0.1.")
@click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")
def command(
    model: str,
    repos: tuple[str, ...],
    port: int | None,
    host: str | None,
    overrides: tuple[str, ...],
) -> None:
    """Keep a scout loaded, for a coding agent to call over MCP or HTTP."""
    import asyncio

    from codescout_jax.serving import over_http
    from codescout_jax.serving.scout import CommandScout

    if port is None and host is not None:
        raise click.UsageError("--host needs --port. Without that, no port is opened.")
    bound = None if port is None else over_http.bind("127.0.0.1" if host is None else host, port)
    # SIGTERM becomes an exception, so that the temporary copies of the code are removed.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    with CommandScout(model, repos, overrides) as scout:

        def stop(number: int, _: object) -> None:
            scout.close()
            os._exit(128 + number)  # MCP's thread that reads standard input can't be interrupted.

        threading.Thread(target=scout.warm_up, daemon=True).start()
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, stop)
        if bound:
            asyncio.run(over_http.serve(scout, bound))
        else:
            from codescout_jax.serving import over_mcp

            over_mcp.serve(scout)
