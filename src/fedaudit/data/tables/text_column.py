"""A column of text as a model's input. It stays text until the model's tokenizer is known."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from fedaudit.data.naming import listing
from fedaudit.data.settings import DataSettings
from fedaudit.data.store import Store
from fedaudit.data.tables.roles import role_headers
from fedaudit.data.tables.table import Table
from fedaudit.support.arrays import Array, Bools, Ints
from fedaudit.support.errors import InputError

Tokenizer = Callable[[list[str]], Array]
"""Turns texts into token ids of shape (texts, length). Each row must depend on its text alone."""


@dataclass(frozen=True, eq=False)
class TextColumn:
    texts: Array
    """A string for each row of the table, with its line breaks."""
    tokenizer: Tokenizer | None = None
    used_keys = frozenset({"text", "max_tokens"})

    def key(self, records: Ints, is_test: Bools) -> None:
        return None

    def decode(
        self, records: Ints, is_test: Bools, store: Store, notes: list[str]
    ) -> Iterator[Array]:
        if self.tokenizer is None:
            remedy = 'Name one that has, as in model.name = "hf:NAME", or remove data.text'
            raise InputError.at("data.text", "the model has no tokenizer to read text", remedy)
        yield self.tokenizer(self.texts[records].tolist())


def read_text_column(table: Table, settings: DataSettings, notes: list[str]) -> TextColumn:
    header = table.require(settings.text or "text", "data.text")
    taken = role_headers(table, settings)
    if header in taken:
        raise InputError.at("data.text", f"'{header}' has another role", "Name another column")
    if (is_empty := table[header] == "").any():
        raise table.error(header, is_empty, "the text is missing", "Fill it in, or remove the row")
    taken |= {header, *filter(None, map(table.find, settings.ignore))}
    if unused := [other for other in table.headers if other not in taken]:
        notes.append(f"The model is given the text alone, and not the columns {listing(unused)}.")
    return TextColumn(table[header])
