"""Quoting of suggested command lines for the user's shell."""

import re
import shlex
import sys
from collections.abc import Iterable
from functools import cache
from pathlib import PureWindowsPath

_WINDOWS_SHELLS = {"cmd": "cmd", "powershell": "powershell", "pwsh": "powershell", "bash": "posix"}


def join_command(arguments: Iterable[object], shell: str | None = None) -> str:
    """Return `arguments` as one command line, quoted so that `shell` parses them unchanged.

    `shell` is "posix", "cmd" or "powershell", by default the one that started this process.
    """
    shell = shell or _detect_shell()
    quote = {"posix": shlex.quote, "cmd": _quote_for_cmd, "powershell": _quote_for_powershell}
    command = " ".join(quote[shell](str(argument)) for argument in arguments)
    # PowerShell evaluates a quoted program name as a string, unless the call operator precedes it.
    return f"& {command}" if shell == "powershell" and command[:1] in "'\"" else command


@cache
def _detect_shell() -> str:
    if sys.platform != "win32":
        return "posix"
    import psutil

    # Unlike `name`, `as_dict` returns None if access is denied.
    try:
        names = [parent.as_dict(["name"])["name"] or "" for parent in psutil.Process().parents()]
    except psutil.NoSuchProcess:
        names = []
    shells = (_WINDOWS_SHELLS.get(PureWindowsPath(name).stem.lower()) for name in names)
    return next(filter(None, shells), "powershell")


def _quote_for_cmd(argument: str) -> str:
    if re.fullmatch(r"[\w\-./\\:]+", argument):
        return argument
    # The C runtime reads backslashes as escapes only before a quote. cmd expands %NAME% even
    # between quotes, so each percent sign is escaped outside them.
    parts = (re.sub(r'(\\+)(?="|\Z)', r"\1\1", part) for part in argument.split("%"))
    return "^%".join('"' + part.replace('"', '""') + '"' for part in parts)


def _quote_for_powershell(argument: str) -> str:
    if not re.search('[$`"“”„%]', argument):  # this form also works in cmd
        return _quote_for_cmd(argument)
    return "'" + re.sub("['‘’‚‛]", r"\g<0>\g<0>", argument) + "'"
