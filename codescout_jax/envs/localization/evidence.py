"""What a conversation has shown: the words and the labels that a demonstration may use."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from codescout_jax.chat.messages import Message
from codescout_jax.envs.localization.answers import Location
from codescout_jax.envs.localization.search import spelled
from codescout_jax.tasks.task import Locations

_WORD = re.compile(r"\w+")


@dataclass(frozen=True)
class Evidence:
    """The issue as it was shown, and each tool call so far."""

    issue_words: tuple[str, ...]
    calls: tuple[tuple[str, str], ...] = ()
    """The terminal's command, if it was that tool, and the output."""

    @classmethod
    def of(cls, messages: list[Message], issue: str) -> "Evidence":
        """The prompt's own words, and those that shortening cut from the issue, do not count."""
        roles = ("system", "user")
        prompts = [message["content"] for message in messages if message["role"] in roles]
        shown = set(_WORD.findall("\n".join(prompts)))
        issue_words = tuple(word for word in dict.fromkeys(_WORD.findall(issue)) if word in shown)
        made = [call["function"] for message in messages for call in message.get("tool_calls", ())]
        commands = [function["arguments"].get("command", "") for function in made]
        outputs = [message["content"] for message in messages if message["role"] == "tool"]
        return cls(issue_words, tuple(zip(commands, outputs, strict=True)))

    def words(self) -> list[str]:
        """Every word shown so far, once each, with those of the issue first."""
        printed = [word for _, output in self.calls for word in _WORD.findall(output)]
        return list(dict.fromkeys([*self.issue_words, *printed]))

    def answer(self, gold: Locations) -> list[Location]:
        """As much of `gold` as the tools have shown."""
        return [location for file in sorted(gold.files) for location in self._in_file(file, gold)]

    def _in_file(self, file: str, gold: Locations) -> Iterator[Location]:
        path = re.compile(rf"(?<![\w./-]){re.escape(file)}(?![\w.])")
        printed = "\n".join(output for _, output in self.calls)
        if not path.search(printed):
            return
        read = "\n".join(output for command, output in self.calls if path.search(command))

        def shown(location: Location) -> bool:
            """Whether it was a search hit or a hit's class, or was read from the file by name."""
            if spelled(location).removesuffix("}") in printed:
                return True
            names = filter(None, (location.class_name, location.function_name))
            return all(_holds(read, name) for name in names)

        labelled = [_function(file, name) for name in names_in(file, gold.functions)]
        functions = list(filter(shown, labelled))
        not_classes = {location.function_name for location in labelled if not location.class_name}
        covered = not_classes | {location.class_name for location in functions}
        others = [
            Location(file=file, class_name=name)
            for name in names_in(file, gold.modules)
            if name not in covered
        ]
        yield from [*functions, *filter(shown, others)] or [Location(file=file)]


def _function(file: str, name: str) -> Location:
    owner, _, function = name.rpartition(".")
    return Location(file=file, class_name=owner or None, function_name=function)


def names_in(file: str, labels: frozenset[str]) -> list[str]:
    """`Class.method` of each label `file:Class.method`."""
    prefix = f"{file}:"
    return sorted(label.removeprefix(prefix) for label in labels if label.startswith(prefix))


def _holds(text: str, name: str) -> bool:
    return bool(re.search(rf"(?<!\w){re.escape(name)}(?!\w)", text))
