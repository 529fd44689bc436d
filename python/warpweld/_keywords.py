"""Holds a function's `**options` to the keywords that it declares."""

from collections.abc import Iterable
from typing import Any

from ._quantized import Quantizer


def check_keywords(options: Iterable[str], declared: Any) -> None:
    """Raises `TypeError` for a keyword that the `TypedDict` `declared` lacks.

    The operator cannot do this, because it also has the parameters that the function sets itself.
    """
    known = declared.__optional_keys__
    for name in options:
        if name not in known:
            remedy = f"its options are {', '.join(sorted(known))}"
            if name in Quantizer._fields:
                remedy = "the options of a format are fields of a `Quantizer` or a `Quantized`"
            raise TypeError(f"this call takes no `{name}`; {remedy}")
