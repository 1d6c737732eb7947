"""Decide which requests are answered, by their Host, their token, and the site that sent them."""

import hmac
import ipaddress
import os
import re
import socket
from collections.abc import Iterable

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from shardmill.dashboard.peers import peer_user

# Whatever a file name holds, a page can run only the dashboard's own script, and load nothing from elsewhere.
HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' data:; base-uri 'none'; "
        "form-action 'self'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
_SESSION_SECONDS = 30 * 24 * 3600


class Guard:
    """Checks requests, and raises `HTTPException`. With no token, it admits only its own user, and root."""

    def __init__(self, token: str, names: Iterable[str], *, is_local: bool) -> None:
        self._token, self._is_local = token, is_local
        self.has_token = bool(token)
        self._names = set(
            map(_host_name, ["localhost", *names, *([] if is_local else [socket.gethostname()])])
        )
        # The cookie does not hold the token, and its name differs between the dashboards of one machine.
        digest = hmac.digest(_encoded(token), b"shardmill session", "sha256").hex()
        self._cookie, self._session = f"shardmill-{digest[:8]}", digest[8:]

    def check_sender(self, request: Request) -> None:
        """Refuse a Host that is not ours, and an action that another site sent."""
        host = _host_name(request.headers.get("host", ""))
        if not self._is_ours(host):
            raise HTTPException(
                400, f"this dashboard does not answer to {host!r}: to let it, start it with --allow-host"
            )
        if request.method not in ("GET", "HEAD") and _is_cross_site(request):
            raise HTTPException(403, "this action came from another site: use the dashboard's own buttons")

    def check_visitor(self, request: Request) -> None:
        """Refuse a visitor without the token or, if there is none, another user of this machine."""
        if self._token:
            if not self._shows_token(request):
                raise _unauthorised("this dashboard needs its token: send `Authorization: Bearer TOKEN`")
        elif peer_user(request.scope["client"], request.scope["server"][1]) not in (None, 0, os.geteuid()):
            raise HTTPException(
                403, "this dashboard belongs to another user, who can share it by setting SHARDMILL_TOKEN"
            )

    def sign_in(self, request: Request, token: str, response: Response) -> None:
        """Set the session's cookie on the response, if the token is right."""
        if not self._is_token(_encoded(token.strip())):
            raise _unauthorised("that is not this dashboard's token")
        is_https = request.headers.get("origin", "").startswith("https:")
        response.set_cookie(self._cookie, self._session, _SESSION_SECONDS, secure=is_https, httponly=True)

    def sign_out(self, response: Response) -> None:
        response.delete_cookie(self._cookie, httponly=True)

    def _shows_token(self, request: Request) -> bool:
        scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
        # Headers are decoded as Latin-1, so this gives back the bytes that were sent.
        if scheme.lower() == "bearer" and self._is_token(bearer.encode("latin-1").strip()):
            return True
        return hmac.compare_digest(_encoded(request.cookies.get(self._cookie, "")), self._session.encode())

    def _is_token(self, given: bytes) -> bool:
        return hmac.compare_digest(given, _encoded(self._token))

    def _is_ours(self, host: str) -> bool:
        """Whether we answer to this Host. Another site can point a name at us, but not an address."""
        try:
            return host in self._names or ipaddress.ip_address(host).is_loopback or not self._is_local
        except ValueError:
            return False


def _host_name(text: str) -> str:
    """Return the name or address alone, from a Host header or a pasted URL."""
    return re.sub(r"^https?://|(:\d+)?/?$", "", text.lower()).strip("[]").removesuffix(".")


def _is_cross_site(request: Request) -> bool:
    """Whether a browser says that another site sent the request. Other programs say nothing."""
    if site := request.headers.get("sec-fetch-site"):
        return site != "same-origin"
    origin = request.headers.get("origin")
    return origin is not None and origin.partition("://")[2] != request.headers["host"]


def _unauthorised(message: str) -> HTTPException:
    return HTTPException(401, message, {"WWW-Authenticate": "Bearer"})


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
