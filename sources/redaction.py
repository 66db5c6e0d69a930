"""Keeps the passwords and signatures in URLs out of messages, which end up in logs."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager

_PASSWORD = re.compile(r"(https?://|://[^/\s:@]*:)[^/\s]*@", re.IGNORECASE)
_PARAMETER = re.compile(r"([?&][^=&?\s]*=)([^&\s]*[^&\s'\",:)\]])")
_SECRET_NAME = re.compile(r"sig|token|key|secret|credential|auth|pass|hmac|code", re.IGNORECASE)
_LONGEST_PLAIN_VALUE = 20


def redacted(text: str) -> str:
    """A parameter such as `?id=7` stays, as it may be all that tells files apart."""
    return _PARAMETER.sub(_parameter, _PASSWORD.sub(r"\1***@", text)) if "://" in text else text


def _parameter(found: re.Match[str]) -> str:
    is_secret = _SECRET_NAME.search(found[1]) or len(found[2]) > _LONGEST_PLAIN_VALUE
    return f"{found[1]}***" if is_secret else found[0]


@contextmanager
def redacting_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.args = tuple(redacted(each) if type(each) is str else each for each in error.args)
        raise
