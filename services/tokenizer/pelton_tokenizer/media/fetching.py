"""Downloads images, only from the hosts that --allowed-media-domains names."""

import asyncio
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from yarl import URL

from pelton.many import side_by_side
from pelton_tokenizer.media.limits import MAX_FETCH_SECONDS, MAX_FILE_BYTES, MAX_REDIRECTS
from pelton_tokenizer.media.picture import refusal
from pelton_tokenizer.media.sources import Source

if TYPE_CHECKING:
    import aiohttp

_AT_ONCE = 8
_REDIRECTS = (301, 302, 303, 307, 308)
_HEADERS = {"user-agent": "pelton", "accept": "image/*,*/*;q=0.5", "accept-encoding": "identity"}


async def with_downloads(
    sources: Sequence[Source], allowed: Sequence[str], count: Callable[[int], None]
) -> list[Source]:
    """Replaces each web address with its file. `count` hears of bytes as they come."""
    names = {s.content: s.name for s in reversed(sources) if isinstance(s.content, str)}
    if not names:
        return list(sources)
    urls = {address: _checked(name, address, allowed) for address, name in names.items()}
    import aiohttp  # slow to import, and most servers fetch nothing

    files: dict[bytes | str, bytes] = {}
    deadline = asyncio.get_running_loop().time() + MAX_FETCH_SECONDS

    async def download(address: str) -> None:
        name = names[address]
        try:
            async with asyncio.timeout_at(deadline):
                files[address] = await _download(session, name, urls[address], allowed, count)
        except TimeoutError:
            raise refusal(name, f"did not arrive in the limit of {MAX_FETCH_SECONDS:g} s") from None
        except (aiohttp.ClientError, ValueError) as error:
            raise refusal(name, f"could not be fetched: {error}") from None

    async with aiohttp.ClientSession(headers=_HEADERS, auto_decompress=False) as session:
        await side_by_side(download, urls, _AT_ONCE)
    return [
        s._replace(content=files[s.content]) if isinstance(s.content, str) else s for s in sources
    ]


async def _download(
    session: "aiohttp.ClientSession",
    name: str,
    url: URL,
    allowed: Sequence[str],
    count: Callable[[int], None],
) -> bytes:
    for _ in range(MAX_REDIRECTS + 1):
        async with session.get(url, allow_redirects=False) as response:
            if response.status in _REDIRECTS and "location" in response.headers:
                url = _checked(name, response.headers["location"], allowed, url)
                continue
            if response.status != 200:
                raise refusal(name, f"could not be fetched: its host answers {response.status}")
            pieces, size = [], 0
            async for piece in response.content.iter_any():
                size += len(piece)
                if max(size, response.content_length or 0) > MAX_FILE_BYTES:
                    raise refusal(name, f"is larger than the limit of {MAX_FILE_BYTES} bytes")
                count(len(piece))
                pieces.append(piece)
            return b"".join(pieces)
    raise refusal(name, f"is redirected more than the limit of {MAX_REDIRECTS} times")


def _checked(name: str, address: str, allowed: Sequence[str], base: URL | None = None) -> URL:
    """It returns the object that was checked, so no second parser can find another host in it."""
    try:
        url = base.join(URL(address)) if base else URL(address)
        host, port = (url.raw_host or "").rstrip("."), url.port
    except ValueError:
        raise refusal(name, "has an address that is not valid") from None
    if url.scheme not in ("http", "https") or not host:
        raise refusal(name, "leads to an address that is not on the web")
    host = f"[{host}]" if ":" in host else host
    for place in (host, f"{host}:{port}"):
        if any(place == e or (e.startswith("*.") and place.endswith(e[1:])) for e in allowed):
            return url
    raise refusal(
        name,
        f"is {'redirected to' if base else 'on'} the host {host[:200]!r}, which the server's "
        "--allowed-media-domains does not name: add it there, or send the file itself",
    )
