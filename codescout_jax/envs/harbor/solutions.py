"""A task's `solution/` as a command that an agent could have typed."""

from shlex import join, quote

from codescout_jax.envs.harbor.definition import Script

_END = "END_OF_FILE"


def solution_command(solution: Script) -> str | None:
    """Its other files are written first. None if one of them is not text."""
    texts = {}
    for path in sorted(solution.folder.rglob("*")):
        if path.is_file() and "__pycache__" not in path.parts:
            try:
                texts[path.relative_to(solution.folder).as_posix()] = path.read_bytes().decode()
            except UnicodeError:
                return None
    variables = [f"{name}={value}" for name, value in solution.variables.items()]
    steps = [f"export {join(variables)}"] if variables else []
    first, _, rest = texts["solve.sh"].partition("\n")
    if len(texts) == 1 and first.startswith("#!") and first.rstrip().endswith("sh"):
        # Not the lines that mark a benchmark's text: a model must not learn those.
        lines = [line for line in rest.splitlines() if not _is_canary(line)]
        return "\n".join([*steps, *lines]).strip()
    for name, text in texts.items():
        place = f"/solution/{name}"
        steps.append(f"mkdir -p {quote(place.rpartition('/')[0])}")
        body = "\n".join(line for line in text.splitlines() if not _is_canary(line))
        steps.append(f"cat >{quote(place)} <<'{_END}'\n{body}\n{_END}")
    return "\n".join([*steps, "chmod -R +x /solution && /solution/solve.sh"])


def _is_canary(line: str) -> bool:
    return line.startswith("#") and "canary" in line.lower()
