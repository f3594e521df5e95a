"""Downloads from the Hugging Face hub that fail in seconds, with one message."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import TypeVar

import huggingface_hub
from huggingface_hub import constants

from lowland.utils.messages import InputError

T = TypeVar("T")
TOO_MANY_REQUESTS, UNAVAILABLE = 429, 503


def from_hub(fetch: Callable[[], T], what: str, otherwise: str) -> T:
    """Calls `fetch`, from the cache alone if the hub does not answer: its client would retry for minutes."""
    status = _status()
    reachable = status < 500 and status != TOO_MANY_REQUESTS
    try:
        with nullcontext() if reachable else offline():
            return fetch()
    except (OSError, ValueError) as error:
        if status == TOO_MANY_REQUESTS:
            cause = f"The hub at {constants.ENDPOINT} limits your requests for now, and the cache has no copy of {what}"
            raise InputError(f"{cause}. Try again in some minutes, set HF_TOKEN, or {otherwise}.") from error
        if reachable:
            cause = f"The hub at {constants.ENDPOINT} did not give {what}: {str(error).splitlines()[0].rstrip('.')}"
            raise InputError(f"{cause}. Check the name and your access to it, or {otherwise}.") from error
        cause = f"Cannot reach the hub at {constants.ENDPOINT} for {what}, and the cache has no copy"
        raise InputError(f"{cause}. Check the connection and HF_HUB_OFFLINE, or {otherwise}.") from error


def _status() -> int:
    try:
        return huggingface_hub.get_session().head(constants.ENDPOINT, timeout=5).status_code
    except Exception:  # the client's errors differ with its version, and every one of them means that it is away
        return UNAVAILABLE


@contextmanager
def offline() -> Iterator[None]:
    """Lets the hub's client read only its cache."""
    was_offline, constants.HF_HUB_OFFLINE = constants.HF_HUB_OFFLINE, True
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        constants.HF_HUB_OFFLINE = was_offline
        logging.disable(logging.NOTSET)
