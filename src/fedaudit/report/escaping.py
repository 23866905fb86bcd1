"""Keeps users' text, such as the names of sites and classes, from being taken for anything else."""

import re

# Control characters, lone surrogates, and the marks that turn the direction of the text after them.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
_LINE_BREAK = re.compile("[\t\n\r\u2028\u2029]+")
_MARKDOWN = re.compile(r"[\\`*\[\]|~$#]|(?<![^\W_])_|_(?![^\W_])")
_MARKDOWN_BLOCK = re.compile(r"^\s*(\d*)([-+=.)])(?=[-=\s]|$)")
_MARKDOWN_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})
_AUTOLINK = re.compile(r"@|:(?=//)|www(?=\.)|\\#(?=\d)", re.IGNORECASE)
_WORD_JOINER = "&#8288;"
# Where the list separator is a semicolon, a spreadsheet starts a cell after one too.
_FORMULA = re.compile(r"""(^|;)(?=[\s"]*[-=+@＝＋－＠])""")


def printable(text: str) -> str:
    """Return the text on one line, with each control character spelled out, as in `\\x1b`."""
    if text.isprintable():
        return text
    line = _LINE_BREAK.sub(" ", text)
    return _UNPRINTABLE.sub(lambda found: found[0].encode("unicode_escape").decode(), line)


def markdown_text(text: str) -> str:
    """Return markdown that shows the text as it is, and neither links nor mentions anyone."""
    escaped = _MARKDOWN.sub(r"\\\g<0>", printable(text).translate(_MARKDOWN_ENTITIES))
    return _AUTOLINK.sub(rf"\g<0>{_WORD_JOINER}", _MARKDOWN_BLOCK.sub(r"\1\\\2", escaped))


def spreadsheet_text(text: str) -> str:
    """Put an apostrophe before whatever a spreadsheet would run as a formula."""
    return _FORMULA.sub(r"\1'", printable(text))
