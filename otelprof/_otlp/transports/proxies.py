"""Which proxy, if any, the usual variables name for a URL."""

import contextlib
import ipaddress
from urllib.parse import SplitResult, urlsplit
from urllib.request import getproxies_environment, proxy_bypass_environment  # type: ignore[attr-defined]

from otelprof._core.destination.endpoint import is_loopback


def address_of(url: SplitResult) -> tuple[str, int]:
    return url.hostname or "", url.port or (443 if url.scheme == "https" else 80)


def authority_of(url: SplitResult) -> str:
    """`host:port`, with the port spelt out."""
    host, port = address_of(url)
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def proxy_for(url: SplitResult, *kinds: str) -> SplitResult | None:
    """The first of `<kind>_proxy` that is set. Raises ValueError for one that we cannot use."""
    proxies = getproxies_environment()
    kind = next((kind for kind in kinds if kind in proxies), None)
    host = url.hostname or ""
    # A cluster's proxy cannot reach this machine's loopback, and NO_PROXY often forgets it.
    if kind is None or is_loopback(host) or proxy_bypass_environment(authority_of(url), proxies):
        return None
    if _in_listed_network(host, proxies.get("no", "")):
        return None
    with contextlib.suppress(ValueError):
        proxy = urlsplit(proxies[kind] if "://" in proxies[kind] else f"http://{proxies[kind]}")
        if proxy.scheme == "http" and all(address_of(proxy)):
            return proxy
    raise ValueError(f"{kind.upper()}_PROXY is not an http:// URL")


def _in_listed_network(host: str, no_proxy: str) -> bool:
    for entry in no_proxy.split(","):
        with contextlib.suppress(ValueError):
            if ipaddress.ip_address(host) in ipaddress.ip_network(entry.strip(), strict=False):
                return True
    return False
