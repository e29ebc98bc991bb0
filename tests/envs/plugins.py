"""What a user would write."""


def calls(attempt, scale: float):
    return scale * attempt.stats["tools/calls"]


def broken(attempt):
    return float("nan")


class Custom:
    last_turn_reminder = ""

    def __init__(self, size: int, sandbox):
        self.size, self.sandbox = size, sandbox

    def check(self, tasks): ...

    def session(self, task): ...
