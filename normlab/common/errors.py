"""The error that users are meant to read, and the exit statuses."""

import difflib
import traceback
from collections.abc import Iterable

EXIT_BAD_INPUT = 2
EXIT_DIVERGED = 3
EXIT_RESUMABLE = 75  # EX_TEMPFAIL
PLUGIN_MARK = "__normlab_plugin__"  # a global of each plug-in's module


class InputError(Exception):
    """Something that the user can mend. The message names the cause and the cure."""


class NewerFormat(InputError):
    """A stored file that a later normlab wrote."""


class Interruption(Exception):
    """The work was cut short from outside, and the same command goes on with it."""


def suggest(word: str, known: Iterable[str]) -> str:
    """The nearest of `known` as a question, or all of them when none is near."""
    choices = list(known)
    nearest = difflib.get_close_matches(word.lower(), choices, n=1, cutoff=0.6)
    return f"Did you mean {nearest[0]}?" if nearest else f"Choose from: {', '.join(choices)}."


def plugin_failure(error: BaseException) -> str | None:
    """One line for an error that arose in a plug-in, or in what it called. None for any other error."""
    places = [(frame, line) for frame, line in traceback.walk_tb(error.__traceback__) if PLUGIN_MARK in frame.f_globals]
    if not places:
        return None
    frame, line = places[-1]
    reason = str(error).strip().partition("\n")[0].rstrip(".")[:300]
    return f"{frame.f_code.co_filename}, line {line}: {type(error).__name__}: {reason}. Mend the plug-in."
