"""Pages in headless Chromium."""

import re
import shutil
from contextlib import contextmanager
from io import BytesIO

from playwright.sync_api import sync_playwright
from pypdf import PdfReader

QUIET = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
QUIET += ["--disable-background-networking", "--disable-component-update"]
PHONE = {"viewport": {"width": 400, "height": 800}, "has_touch": True, "is_mobile": True}


@contextmanager
def chromium():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
        yield browser
        browser.close()


def drawn(page):
    page.wait_for_selector("[aria-busy]", state="detached")
    page.evaluate("new Promise(drawn => requestAnimationFrame(() => setTimeout(drawn)))")


def opened(browser, path, choices="", **device):
    """The page once it is drawn, and a list of its errors, dialogs and requests for other files."""
    page, troubles = browser.new_page(**{"viewport": {"width": 1200, "height": 900}} | device), []
    page.on("console", lambda message: troubles.append(message.text))
    page.on("pageerror", troubles.append)
    page.on("dialog", lambda dialog: (troubles.append(dialog.message), dialog.dismiss()))
    page.on("request", lambda own: own.url == path.as_uri() or troubles.append(own.url))
    page.goto(path.as_uri() + choices)
    drawn(page)
    return page, troubles


def printed(page):
    """The pages of the PDF that Chromium prints by default, which is without backgrounds."""
    return PdfReader(BytesIO(page.pdf(format="A4"))).pages


def printed_lines(page):
    return [
        " ".join(x.split()) for sheet in printed(page) for x in sheet.extract_text().split("\n")
    ]


def printed_boxes(page, colour):
    """How many shapes are printed in a CSS colour, such as "rgb(1, 2, 3)"."""
    wanted, fill, count = [*map(int, re.findall(r"\d+", colour))], None, 0
    for sheet in printed(page):
        for operands, operator in sheet.get_contents().operations:
            if operator == b"rg":
                fill = [round(255 * x) for x in operands]
            count += operator == b"f" and fill == wanted
    return count


def style(locator, name):
    return locator.evaluate("(element, name) => getComputedStyle(element)[name]", name)


def least_contrast(page):
    """The least ratio of luminances between any text and what lies behind it, as WCAG counts."""
    return page.evaluate("""() => {
      const luminance = (colour) => {
        const [r, g, b] = colour.match(/[\\d.]+/g).map((x) => x / 255)
          .map((x) => (x <= 0.04045 ? x / 12.92 : ((x + 0.055) / 1.055) ** 2.4));
        return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
      };
      const behind = (element) => {
        const colour = getComputedStyle(element).backgroundColor;
        return colour.startsWith("rgba") ? behind(element.parentElement) : colour;
      };
      const ratios = [...document.querySelectorAll("main *:not(script, .mark *)")]
        .filter((x) => [...x.childNodes].some((node) => node.nodeType === 3 && node.data.trim()))
        .map((x) => luminance(getComputedStyle(x)[x.ownerSVGElement ? "fill" : "color"])
          / luminance(behind(x)));
      return Math.min(...ratios.map((ratio) => Math.max(ratio, 1 / ratio)));
    }""")


def tab_to(page, selector):
    """Press Tab until an element that matches has the focus, and return how often that was."""
    for presses in range(1, 60):
        page.keyboard.press("Tab")
        if page.evaluate("selector => document.activeElement.matches(selector)", selector):
            return presses
    raise AssertionError(f"Tab never reaches {selector}")
