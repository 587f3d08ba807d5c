"""Links to the console. A worker makes those of a notice, so the key never reaches Temporal."""

import base64
import hmac
import os
import secrets
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import quote

from retinue.schemas.errors import RetinueError
from retinue.schemas.notice import Channel, Notice
from retinue.schemas.values.value import canonical
from retinue.settings import Settings

_DEFAULT_ADDRESS = "http://127.0.0.1:8400"
_LONGEST_SECONDS = 86400
_SHORTEST_KEY = 32


@dataclass(frozen=True)
class Links:
    settings: Settings

    def for_notice(self, notice: Notice, channel: Channel) -> str:
        """The link for a notice, or "" if no console is known.

        A group's channel gets an unsigned link, since anyone in it could use a signed one.
        """
        if not (base := self._address()):
            return ""
        if (hold := notice.hold) is None:
            return self.for_task(notice.trace_id)
        page, name = f"{base}/holds/{quote(hold.hold_id, safe='')}", channel.approver
        if not (name and hold.asks(name) and (self.settings.console_key or not self.settings.deployed)):
            return page
        until = int(min(hold.deadline.timestamp(), time.time() + _LONGEST_SECONDS))
        return f"{page}?key={self.signed(name, until, 'hold', hold.hold_id)}"

    def for_task(self, id: str) -> str:
        """If no console is known, the link is to where `retinue serve` listens by default."""
        return f"{self._address() or _DEFAULT_ADDRESS}/tasks/{quote(id, safe='')}"

    def signed(self, name: str, until: int, *subject: str) -> str:
        written = base64.urlsafe_b64encode(name.encode()).decode().rstrip("=")
        return f"{written}.{until}.{self.mac(written, str(until), *subject)}"

    def signer(self, key: str, *subject: str) -> str | None:
        """The name in a key that was made for this subject, and has not expired."""
        written, until, mac = [*key.split("."), "", ""][:3]
        if not (key.isascii() and hmac.compare_digest(mac, self.mac(written, until, *subject))):
            return None
        return base64.urlsafe_b64decode(written + "==").decode() if int(until) > time.time() else None

    def mac(self, *parts: str) -> str:
        return hmac.digest(self._key().encode(), canonical(parts), "sha256").hex()[:40]

    def announce(self, address: str) -> None:
        """Tell the workers that share this home where the console is."""
        self._key()
        self.settings.home.mkdir(parents=True, exist_ok=True)
        (self.settings.home / "console.url").write_text(address)

    def _address(self) -> str:
        file = self.settings.home / "console.url"
        known = file.read_text() if not self.settings.deployed and file.exists() else ""
        return (self.settings.console_url or known).rstrip("/")

    def _key(self) -> str:
        if (key := self.settings.console_key) is not None:
            if len(key) < _SHORTEST_KEY:
                raise RetinueError(
                    f"RETINUE_CONSOLE_KEY needs {_SHORTEST_KEY} characters; try: openssl rand -hex 32"
                )
            return key
        if not (file := self.settings.home / "console.key").exists():
            file.parent.mkdir(parents=True, exist_ok=True)
            # Linked into place, so that one of two racing processes wins, and neither reads half a key.
            with tempfile.NamedTemporaryFile("w", dir=file.parent) as new, suppress(FileExistsError):
                new.write(secrets.token_hex(32))
                new.flush()
                os.link(new.name, file)
        return file.read_text()
