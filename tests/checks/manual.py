"""The manual's table of checks, from the registry. Run this file to write it into the page."""

from pathlib import Path

from fedaudit.checks.registry import CHECKS
from fedaudit.sources.settings import SOURCE_NAMES

PAGE = Path(__file__).parents[2] / "docs" / "verdicts.md"
HEAD = "| Check | It holds if | Kind | Sources | Waived by |\n|---|---|---|---|---|\n"
KINDS = ("not-what-ran", "weak-attacks", "unseen-leak", "note")
WAIVERS = {"never": "", "ledger": "a ledger", "proof": "any proof"}


def row(check):
    sources = [source for source in SOURCE_NAMES if source not in check.not_for]
    where = "all" if len(sources) == len(SOURCE_NAMES) else ", ".join(sources)
    waiver = WAIVERS[check.waiver]
    return f"| `{check.id}` | {check.condition} | `{check.kind}` | {where} | {waiver} |\n"


def table():
    return HEAD + "".join(map(row, sorted(CHECKS.values(), key=lambda c: KINDS.index(c.kind))))


if __name__ == "__main__":
    PAGE.write_text(PAGE.read_text("utf-8").partition(HEAD)[0] + table(), "utf-8")
