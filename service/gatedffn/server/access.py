"""Who may compute, list and write. Whoever can call a module can work out its weights."""

import hmac
import ipaddress
from functools import lru_cache
from urllib.parse import urlsplit

from gatedffn.errors import ForbiddenError, UnauthorizedError, UnavailableError, quote
from gatedffn.server.exchange import Exchange
from gatedffn.settings import is_loopback

WAY_OUT = "to allow that, start the server with GATEDFFN_API_KEY, or with --allow-anonymous"


def admit(exchange: Exchange) -> None:
    check_access(exchange)
    if reason := exchange.worker.not_ready_reason:
        raise UnavailableError(reason)


def check_access(exchange: Exchange) -> None:
    worker, headers = exchange.worker, exchange.headers
    if worker.api_key is not None:
        authorization = headers.get(b"authorization", b"")
        scheme, _, given = authorization.partition(b" ")
        if scheme.lower() != b"bearer" or not hmac.compare_digest(given.strip(), worker.api_key):
            fault = "wrong" if authorization else "missing"
            raise UnauthorizedError(f"the API key is {fault}; send it as 'Authorization: Bearer KEY'")
    elif not worker.settings.allow_anonymous:
        address = (exchange.scope.get("server") or ("",))[0]
        if _is_exposed(worker.settings.host, address):
            if worker.settings.has_user_weights:  # under another ASGI server, as `gatedffn serve` would not start
                raise ForbiddenError(f"with no key, this server's weights are served only on loopback; {WAY_OUT}")
        else:
            _check_local(address, headers.get(b"host"), headers.get(b"origin"))


@lru_cache(maxsize=64)
def _is_exposed(listens_on: str, address: str) -> bool:
    try:
        ipaddress.ip_address(address)
    except ValueError:  # a Unix socket's path, or the name that a test client makes up
        return False
    return not (is_loopback(listens_on) and is_loopback(address))


@lru_cache(maxsize=64)
def _check_local(address: str, host: bytes | None, origin: bytes | None) -> None:
    """Loopback alone keeps no web page out: after DNS rebinding, the page's own name leads there."""
    for header, prefix, value in (("Host", "//", host), ("Origin", "", origin)):
        if value is not None:
            name = _host_name(prefix + value.decode("latin-1"))
            if not (name and (is_loopback(name) or name in (address, "0.0.0.0"))):
                raise ForbiddenError(
                    f"the request's {header} is {quote(value.decode('latin-1'))}, "
                    f"but with no key this server answers only its own machine; {WAY_OUT}"
                )


def _host_name(url: str) -> str | None:
    try:
        return urlsplit(url).hostname
    except ValueError:
        return None
