"""A person at the console, in Chromium, who uses only the keyboard.

With SCREENSHOTS set to a folder, each page that is checked is saved there at both widths, in light and dark.
"""

import os
import re
from contextlib import asynccontextmanager
from pathlib import Path

from playwright.async_api import async_playwright, expect
from served import Served, installed

_QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
_PHONE, _DESKTOP = {"width": 390, "height": 800}, {"width": 1280, "height": 800}
_OUT_OF_PLACE = re.compile(r"`|\de-\d\d|\bretinue [a-z]+|is not of type|Input should|required property")
# The lowest contrast between a text and what lies behind it, as WCAG reckons it, and that text.
_LOWEST_CONTRAST = """() => {
    const brush = new OffscreenCanvas(1, 1).getContext("2d", {willReadFrequently: true});
    const luminance = (colours) => {
        for (const colour of colours) { brush.fillStyle = colour; brush.fillRect(0, 0, 1, 1); }
        const [r, g, b] = [...brush.getImageData(0, 0, 1, 1).data].map((it) => ((it / 255 + 0.055) / 1.055) ** 2.4);
        return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
    };
    const behind = (it) => it ? [...behind(it.parentElement), getComputedStyle(it).backgroundColor] : [];
    const hasText = (it) => [...it.childNodes].some((node) => node.nodeType == 3 && node.data.trim());
    return [...document.querySelectorAll("body *")].filter((it) => hasText(it) && it.checkVisibility()).slice(0, 400)
        .map((it) => {
            const [ground, ink] = [luminance(behind(it)), luminance([getComputedStyle(it).color])];
            return [Math.max(ground / ink, ink / ground), it.textContent];
        }).sort((a, b) => a[0] - b[0])[0];
}"""


@asynccontextmanager
async def browser_page(**options):
    program = installed("chromium", "chromium-browser", "google-chrome")
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=program, args=_QUIET)
        expect.set_options(timeout=40_000)
        yield await browser.new_page(viewport=_PHONE, **options)
        await browser.close()


class Visitor:
    def __init__(self, rig, page, served):
        self.rig, self.page, self.served, self.main = rig, page, served, page.locator("main")
        self.questions, self.errors = [], []
        page.on("dialog", self._confirm)
        page.on("pageerror", self.errors.append)

    @classmethod
    async def sign_in(cls, rig, page, role="operator", tenants=()):
        self = cls(rig, page, await Served.start(rig))
        self.name = f"ann-{rig.name}"
        await self.go(f"/login?token={await self.served.token(role, 'ann', tenants)}&next=/agents")
        return self

    async def go(self, path):
        await self.page.goto(self.served.url + path)

    async def press(self, name, role="button", within=None):
        await self.reach((within or self.page).get_by_role(role, name=name).first)
        await self.page.keyboard.press("Enter")

    async def follow(self, name, within=None):
        async with self.page.expect_navigation():
            await self.press(name, "link", within)

    async def submit(self, name):
        async with self.page.expect_navigation(timeout=60_000):
            await self.press(name)

    async def unfold(self, text, within=None):
        await self.reach((within or self.page).locator("summary", has_text=text).first)
        await self.page.keyboard.press("Enter")

    async def type(self, label, text, within=None):
        """Replace a field's text, or choose the option that begins so."""
        field = (
            (within or self.page)
            .get_by_label(re.compile(rf"^\s*{re.escape(label)}\b"))
            .locator("visible=true")
        )
        await self.reach(field.first)
        if await field.first.evaluate("it => it.tagName == 'SELECT' || it.type == 'date'"):
            await self.page.keyboard.type(text)
        else:
            await self.page.keyboard.press("Control+A")
            await self.page.keyboard.insert_text(text)

    async def tick(self, label):
        await self.reach(self.page.get_by_label(label).first)
        await self.page.keyboard.press("Space")

    async def reach(self, target):
        """Arrive by Tab from the control before, which shows that the target is in the order of tabbing."""
        await expect(target).to_be_visible()
        await target.focus()
        await self.page.keyboard.press("Shift+Tab")
        await self.page.keyboard.press("Tab")
        await expect(target).to_be_focused()

    async def sees(self, *texts, within=None):
        for text in texts:
            await expect(within or self.main).to_contain_text(text)

    async def check(self, name):
        """The page fits both widths, can be read in light and dark, and has no words that belong in a terminal."""
        assert _OUT_OF_PLACE.findall(await self.page.locator("body").inner_text()) == []
        for scheme, size in [("light", _DESKTOP), ("dark", _DESKTOP), ("dark", _PHONE), ("light", _PHONE)]:
            await self.page.set_viewport_size(size)
            await self.page.emulate_media(color_scheme=scheme)
            assert await self.page.evaluate("document.documentElement.scrollWidth") <= size["width"]
            if size == _DESKTOP:
                assert (lowest := await self.page.evaluate(_LOWEST_CONTRAST))[0] >= 4.5, (scheme, lowest)
            if folder := os.environ.get("SCREENSHOTS"):
                await self.page.screenshot(
                    path=Path(folder, f"{name}-{size['width']}-{scheme}.png"), full_page=True
                )
        assert self.errors == []

    async def _confirm(self, dialog):
        self.questions.append(dialog.message)
        await dialog.accept()
