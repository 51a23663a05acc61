"""Errors that the user can fix, with messages that are formatted for each `Interface`."""

from collections.abc import Iterable

from gluon_car.base.messages import Interface, Message, MessageSource, Option


class UserError(Exception):
    """An invalid input or setting. Commands print it without a traceback.

    `message` states the object, the expected value and the actual one. `remediation` states the
    fix. Either can be a template that refers to an `Option` or a `Command`.
    """

    def __init__(self, message: MessageSource, remediation: MessageSource | None = None) -> None:
        self.message = Message(message)
        self.remediation = None if remediation is None else Message(remediation)
        super().__init__(self.message, self.remediation)

    def format(self, interface: Interface | None = None) -> str:
        """Return the message and the remediation, formatted for `interface`.

        For `Interface.PAGE`, a remediation that refers to an option or a command is omitted.
        """
        text = self.message.format(interface)
        if self.remediation is None or (
            interface is Interface.PAGE and self.remediation.references
        ):
            return text
        separator = "\n" if "\n" in text else "; "
        return text + separator + self.remediation.format(interface)

    def __str__(self) -> str:
        return self.format()


class BadFileError(UserError):
    """The input file `name` is unusable because of `cause`. Batch jobs record it and continue."""

    def __init__(
        self, name: object, cause: MessageSource, remediation: MessageSource | None = None
    ) -> None:
        self.name = str(name)
        self._cause = Message(cause)
        super().__init__(t"{self.name}: {self._cause}", remediation)
        self.args = (self.name, self._cause, self.remediation)

    @property
    def cause(self) -> str:
        """The error's text without the file name."""
        return str(UserError(self._cause, self.remediation))


class FormatError(Exception):
    """A file's content is invalid. The code that opened the file adds its name."""

    def __init__(self, message: MessageSource) -> None:
        self.message = Message(message)
        super().__init__(self.message)


def require(
    condition: object, message: MessageSource, remediation: MessageSource | None = None
) -> None:
    """Raise UserError with `message` and `remediation` unless `condition` is true."""
    if not condition:
        raise UserError(message, remediation)


def require_choice(option_name: str, value: object, choices: Iterable[object]) -> None:
    """Raise UserError unless `value`, of the Python keyword `option_name`, is among `choices`."""
    choices = list(choices)
    expected = ", ".join(map(str, choices))
    require(value in choices, t"{Option(option_name)} must be one of {expected}, got {value!r}")


def summarize_error(error: BaseException) -> str:
    """Return the first line of a library's `error`, or its type's name if it has no message."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def format_list(lines: Iterable[object]) -> str:
    """Return `lines` as indented text to append to a message, each after a line break."""
    return "".join(f"\n  {line}" for line in lines)
