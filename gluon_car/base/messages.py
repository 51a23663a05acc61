"""Messages with references to options and commands, which are formatted for each interface.

    Message(t"{path} is not empty; pass {Option('force', True)} to overwrite it")

contains `--force` on the command line and `force=True` in Python. Any other interpolated value
is plain text, and is never parsed.
"""

import enum
from dataclasses import dataclass
from string.templatelib import Template, convert

from gluon_car.base.shell import join_command

type MessageSource = str | Template | Message


class Interface(enum.StrEnum):
    PYTHON = "python"
    CLI = "cli"
    PAGE = "page"


_default_interface = Interface.PYTHON


def set_default_interface(interface: Interface) -> None:
    """Set the interface for which `str` formats messages and errors in this process."""
    global _default_interface
    _default_interface = interface


@dataclass(frozen=True)
class Option:
    """A reference to a setting by its Python keyword, with a suggested `value` unless it is None.

    `flag` is the command-line spelling, where that does not follow from `name`.
    """

    name: str
    value: object = None
    flag: str | None = None

    def format(self, interface: Interface) -> str:
        if interface is Interface.PYTHON:
            return self.name if self.value is None else f"{self.name}={self.value!r}"
        if interface is Interface.PAGE:
            return self.name.replace("_", " ")
        prefix = "--no-" if self.value is False else "--"
        flag = self.flag or prefix + self.name.replace("_", "-")
        return flag if isinstance(self.value, bool | None) else f"{flag} {self.value}"


@dataclass(frozen=True, init=False)
class Command:
    """A reference to a `gluon-car` command line: `Command("index", directory, "--prune")`."""

    arguments: tuple[str, ...]

    def __init__(self, *arguments: object) -> None:
        object.__setattr__(self, "arguments", tuple(map(str, arguments)))

    def to_shell_string(self) -> str:
        """Return the command line, quoted for this platform's shell."""
        return join_command(["gluon-car", *self.arguments])

    def format(self, interface: Interface) -> str:
        if interface is Interface.PAGE:
            return self.arguments[0]
        return f"`{self.to_shell_string()}`"


class Message:
    """Text with references to options and commands. It can be pickled, and nested in a template."""

    def __init__(self, *sources: MessageSource) -> None:
        self.parts: list[str | Option | Command] = []
        for source in sources:
            if isinstance(source, Template):
                self._append_template(source)
            else:
                self.parts += source.parts if isinstance(source, Message) else [source]

    def _append_template(self, template: Template) -> None:
        for part in template:
            if isinstance(part, str):
                self.parts.append(part)
            elif isinstance(part.value, Option | Command):
                self.parts.append(part.value)
            elif isinstance(part.value, Message | Template):
                self.parts += Message(part.value).parts
            else:
                self.parts.append(format(convert(part.value, part.conversion), part.format_spec))

    @property
    def references(self) -> list[Option | Command]:
        return [part for part in self.parts if not isinstance(part, str)]

    def format(self, interface: Interface | None = None) -> str:
        """Return the text formatted for `interface`, or for the process's default interface."""
        interface = interface or _default_interface
        return "".join(p if isinstance(p, str) else p.format(interface) for p in self.parts)

    def __str__(self) -> str:
        return self.format()
