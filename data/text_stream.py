"""Decoding tokens as they come, without splitting a character."""

from collections.abc import Iterable

from normlab.data.tokenizer import Tokenizer


class TextStream:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self._before: list[int] = []  # some tokenizers spell a token otherwise at the start of a text
        self._held: list[int] = []

    def add(self, ids: Iterable[int], is_last: bool = False) -> str:
        """The text that these tokens complete."""
        self._held += ids
        text = self.tokenizer.decode(self._before + self._held)
        if text.endswith("\ufffd") and not is_last:
            return ""
        new = text[len(self.tokenizer.decode(self._before)) :]
        if new:
            self._before, self._held = self._held, []
        return new
