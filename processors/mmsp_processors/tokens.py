"""Text to ids, such that what a user typed never becomes a control token."""

import copy
import re
from functools import lru_cache
from typing import Any

from mmsp_processors.errors import RowError

# A lone surrogate: valid text never holds one, so it can mark escaped text without being forged.
_ESCAPE = "\ud800"
# Grounding data types these around boxes and names. They carry no structure, so they stay tokens.
_GROUNDING = re.compile(r"<\|(box|quad|object_ref)_(start|end)\|>")


class Tokenizer:
    """Users' text goes through `escape` before a template sees it, and the rendered text through `encode`."""

    def __init__(self, tokenizer: Any) -> None:
        self._plain = copy.deepcopy(tokenizer.backend_tokenizer)
        self._plain.no_truncation()
        self._plain.no_padding()
        self._plain.encode_special_tokens = True
        added = self._plain.get_added_tokens_decoder()
        self.special = {token.content: number for number, token in added.items() if token.special}
        longest_first = sorted(self.special, key=len, reverse=True)
        self._pattern = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._encode_short = lru_cache(maxsize=1024)(self._encode_plain)

    def escape(self, text: str) -> str:
        try:
            text.encode()
        except UnicodeEncodeError:
            raise RowError(
                "its text is not valid Unicode; if the file is in another encoding, save it as UTF-8"
            ) from None
        return self._pattern.sub(lambda m: m[0] if _GROUNDING.fullmatch(m[0]) else _ESCAPE.join(m[0]), text)

    def encode(self, text: str) -> list[int]:
        ids: list[int] = []
        for place, piece in enumerate(self._pattern.split(text)):
            if place % 2:
                ids.append(self.special[piece])
            elif piece:
                # Role headers and system texts repeat in every row.
                ids += self._encode_short(piece) if len(piece) < 100 else self._encode_plain(piece)
        return ids

    def _encode_plain(self, text: str) -> list[int]:
        # The batch call is the one that skips character offsets.
        return self._plain.encode_batch_fast([text.replace(_ESCAPE, "")], add_special_tokens=False)[0].ids
