"""Who may call the routes: holders of the token, and no page of another site."""

import base64
import hmac
import ipaddress
from contextlib import suppress
from typing import Annotated, Any
from urllib.parse import urlsplit

from fastapi import Depends, HTTPException, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

Credentials = Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))]
SEND_TOKEN = "Send this server's token, as the header Authorization: Bearer TOKEN."


def token_check(token: str, for_browsers: bool = False) -> Any:
    """A dependency that refuses requests without the token. A browser gives it as a password."""
    expected = token.strip().encode(errors="surrogateescape")

    async def check(request: Request, credentials: Credentials) -> None:
        given = credentials.credentials.strip().encode("latin-1") if credentials else b""
        scheme, _, encoded = request.headers.get("authorization", "").partition(" ")
        if for_browsers and scheme.lower() == "basic":
            with suppress(ValueError):
                given = base64.b64decode(encoded).partition(b":")[2].strip()
        if hmac.compare_digest(given, expected):
            return
        if not for_browsers:
            raise HTTPException(401, SEND_TOKEN, {"WWW-Authenticate": "Bearer"})
        challenge = {"WWW-Authenticate": 'Basic realm="natpn", charset="UTF-8"'}
        raise HTTPException(401, f"{SEND_TOKEN} In a browser, it is the password.", challenge)

    return check


async def require_own_site(request: Request) -> None:
    """Refuses what another site's page has made a browser send. A link to the page still works."""
    headers = request.headers
    if (site := headers.get("sec-fetch-site")) is not None:
        is_link = request.method == "GET" and headers.get("sec-fetch-dest") == "document"
        is_own = site in ("same-origin", "none") or is_link
    else:  # browsers leave it out over plain HTTP to other machines
        is_own = (
            headers.get("origin", "//" + (host := headers.get("host", ""))).partition("//")[2]
            == host
        )
    if not is_own:
        raise HTTPException(403, "This request comes from another site's page.")


async def require_loopback_name(request: Request) -> None:
    """Without a token, refuses other host names: any site can point its own at this machine."""
    with suppress(ValueError):
        name = urlsplit(f"//{request.headers.get('host', '')}").hostname or ""
        if name == "localhost" or ipaddress.ip_address(name).is_loopback:
            return
    raise HTTPException(403, "Open this as 127.0.0.1 or localhost. Behind a proxy, set --token.")
