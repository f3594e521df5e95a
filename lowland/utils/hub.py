"""Downloads from the Hugging Face hub that fail in seconds, with one message that names the cause."""

import logging
import ssl
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from json import JSONDecodeError
from typing import TypeVar
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import huggingface_hub
from huggingface_hub import constants
from huggingface_hub.utils import httpx
from safetensors import SafetensorError

from lowland.utils.messages import InputError

T = TypeVar("T")
PROXY_LOGIN, TOO_MANY_REQUESTS, SERVER_ERROR = 407, 429, 500


def from_hub(fetch: Callable[[], T], what: str, otherwise: str) -> T:
    """Calls `fetch`, from the cache alone if the hub does not answer: its client would retry for minutes."""
    outage = _outage()
    try:
        with offline() if outage else nullcontext():
            return fetch()
    except (InputError, KeyError):
        raise
    except Exception as error:  # each client, and each kind of file, has errors of its own
        cause, remedy = _explained(outage or error)
        lack = f", and the cache has no copy of {what}" if outage else f", so {what} is missing"
        raise InputError(f"{cause}{lack}. {remedy}, or {otherwise}.") from error


def _outage() -> Exception | None:
    """Returns why the hub cannot be used, if it cannot."""
    try:
        answer = huggingface_hub.get_session().head(constants.ENDPOINT, timeout=5)
        if answer.status_code in (PROXY_LOGIN, TOO_MANY_REQUESTS) or answer.status_code >= SERVER_ERROR:
            answer.raise_for_status()
    except Exception as error:
        return error
    return None


def _explained(error: BaseException) -> tuple[str, str]:
    """Returns the cause and the remedy, from the error and those that led to it."""
    chain, hub = [error], f"the hub at {constants.ENDPOINT}"
    while (earlier := chain[-1].__cause__ or chain[-1].__context__) and earlier not in chain:
        chain.append(earlier)
    status = next((each.response.status_code for each in chain if isinstance(each, httpx.HTTPStatusError)), 0)
    said = " ".join(str(error).split())[:200].rstrip(".")

    def has(*kinds: type) -> bool:
        return any(isinstance(each, kinds) for each in chain)

    if has(ssl.SSLCertVerificationError):
        return (
            f"Python does not trust the certificate of {hub}, as happens behind a company's firewall",
            "Name a file with your company's certificates in SSL_CERT_FILE",
        )
    never_connected, address = has(httpx.ConnectError, httpx.ConnectTimeout), urlsplit(constants.ENDPOINT)
    uses_proxy = getproxies().keys() & {address.scheme, "all"} and not proxy_bypass(address.netloc)
    if has(httpx.ProxyError) or status == PROXY_LOGIN or (never_connected and uses_proxy):
        return f"The proxy does not connect to {hub}", f"Check {address.scheme.upper()}_PROXY and NO_PROXY"
    if status == TOO_MANY_REQUESTS:
        return f"For now, {hub} limits your requests", "Try again in some minutes, set HF_TOKEN"
    if status >= SERVER_ERROR:
        return f"Cannot reach {hub}, which answers with error {status}", "Try again later"
    if never_connected or has(huggingface_hub.errors.OfflineModeIsEnabled):
        return f"Cannot reach {hub}", "Check the connection and HF_HUB_OFFLINE"
    if has(httpx.TransportError, huggingface_hub.errors.XetDownloadError):
        return f"The download from {hub} broke off", "Give the same command again"
    if status or has(FileNotFoundError, huggingface_hub.errors.HFValidationError):
        return f"The request to {hub} was refused ({said})", "Check the name and your access to it"
    if has(SafetensorError, JSONDecodeError):
        return (
            f"What came from {hub} cannot be read ({said})",
            f"Delete its damaged copy under {constants.HF_HUB_CACHE}",
        )
    return f"Loading from {hub} failed ({said or type(error).__name__})", "Mend that"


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
