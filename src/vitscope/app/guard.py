"""Access control, which runs before every route.

The token arrives in the printed URL, and after that in a cookie. A page on another site could make the browser send
that cookie, or point its own host name at this machine (DNS rebinding). So the Origin and Host headers are checked too.
"""

import ipaddress
import secrets
from dataclasses import dataclass
from urllib.parse import urlsplit

from starlette.datastructures import MutableHeaders
from starlette.requests import HTTPConnection
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

LOOPBACK = "localhost", "127.0.0.1", "::1"
HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'; base-uri 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",  # the next server on this port may have other images at the same URLs
}
NO_TOKEN = (
    "The token is missing or out of date. vitscope serve makes a new one each time it starts.\n\n"
    "To get back to this view, open the URL that it printed in another tab, and then reload this one. "
    "If that URL has another port, add to it the end of this page's address, from the # on."
)


@dataclass(frozen=True)
class Guard:
    """ASGI middleware that refuses any request without the token, or from another site.

    Attributes:
        app: The application to protect.
        token: The secret.
        cookie: The cookie's name. Cookies ignore ports, so each server needs a name of its own.
        host: The name or the address that the server was started with.
        any_address: Whether the server listens on all of the machine's addresses. Any IP address is then accepted as
            the Host, since DNS rebinding needs a name.
    """

    app: ASGIApp
    token: str
    cookie: str
    host: str
    any_address: bool

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = HTTPConnection(scope)
        refusal = self._refusal(request)

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in HEADERS.items():
                    headers.setdefault(name, value)
                if not refusal and "token" in request.query_params:
                    headers.append("Set-Cookie", f"{self.cookie}={self.token}; Path=/; HttpOnly; SameSite=Lax")
            await send(message)

        await (refusal or self.app)(scope, receive, send_with_headers)

    def _refusal(self, request: HTTPConnection) -> Response | None:
        host, origin = request.headers.get("host", ""), request.headers.get("origin")
        if not self._is_ours(host):
            return PlainTextResponse("This is not the server's host name. Open the URL that it printed.", 403)
        if origin not in (None, f"http://{host}", f"https://{host}"):
            return PlainTextResponse("Other sites may not use this server. Open the URL that it printed.", 403)
        offered = request.query_params.get("token", ""), request.cookies.get(self.cookie, "")
        if not any(secrets.compare_digest(each.encode(errors="replace"), self.token.encode()) for each in offered):
            return PlainTextResponse(NO_TOKEN, 401)
        return None

    def _is_ours(self, host: str) -> bool:
        """The port is ignored, since a tunnel may use a different one."""
        try:
            name = urlsplit(f"//{host}").hostname or ""
            return name in (*LOOPBACK, self.host.lower()) or (self.any_address and bool(ipaddress.ip_address(name)))
        except ValueError:
            return False
