"""Every number and list in a spec has a limit, and what is beyond it is refused at once."""

import json

import pytest

import fedaudit
from fedaudit.cli.schema import schema_text
from fedaudit.site.spec import SiteSpec
from fedaudit.support.documents import validated
from fedaudit.support.errors import InputError
from fedaudit.support.settings import Settings
from tests.helpers import tiny_spec


def nodes(schema, place=""):
    if isinstance(schema, dict):
        yield place, schema
    if isinstance(schema, dict | list):
        for key, part in schema.items() if isinstance(schema, dict) else enumerate(schema):
            yield from nodes(part, f"{place}/{key}")


def is_limited(node):
    has_top = {"maximum", "exclusiveMaximum"} & set(node)
    has_bottom = {"minimum", "exclusiveMinimum"} & set(node)
    return {"const", "enum"} & set(node) or (has_top and has_bottom)


def test_the_schema_states_a_limit_for_every_number():
    schemas = [json.loads(schema_text("spec")), SiteSpec.model_json_schema()]
    numbers = {at: n for at, n in nodes(schemas) if n.get("type") in ("integer", "number")}
    assert len(numbers) > 100
    assert [place for place, node in numbers.items() if not is_limited(node)] == []


@pytest.mark.parametrize(
    ("key", "within", "beyond"),
    [
        ("count", 10**6, 10**6 + 1),
        ("count", -(10**6), -(10**7)),
        ("default", 1e30, 1e300),
        ("nested", {"a": [1, "b"]}, {"a": [10**7]}),
        ("nested", {"a": [1] * 100}, {"a": [1] * (10**6 + 1)}),
    ],
)
def test_a_new_key_is_limited_without_saying_so(key, within, beyond):
    class New(Settings):
        __module__ = "fedaudit.new"
        count: int | None = None
        default: float = 0.0
        nested: dict[str, list[int | str]] = {}

    assert getattr(validated(New, {key: within}), key) == within
    with pytest.raises(InputError, match=r"1,000,000|1e\+38"):
        validated(New, {key: beyond})


def test_the_keys_of_a_users_defence_are_left_alone():
    class Masking(fedaudit.Defense):
        name = "masking"
        modulus: int = 0

    assert Masking(modulus=2**32).modulus == 2**32


@pytest.mark.parametrize(
    ("table", "key", "value"),
    [
        ("unlearning", "trials", 10**8),
        ("participation", "trials", 10**6),
        ("federation", "rounds", 10**9),
    ],
)
def test_the_refusal_states_the_limit(table, key, value):
    for spec in (
        tiny_spec(**{table: {key: value}}),
        tiny_spec(sweep={f"{table}.{key}": [9, value]}),
    ):
        with pytest.raises(InputError, match=f"{table}.{key}: it is {value}. Give at most 100,000"):
            fedaudit.load_spec(spec)


def test_large_numbers_that_have_a_use_are_taken():
    spec = tiny_spec(seed=2**127, federation={"batch_size": 10**9}, data={"limit": 10**8})
    assert fedaudit.load_spec(spec).seed == 2**127


@pytest.mark.parametrize("table", ["sweep", "federation"])
def test_a_key_of_many_parts_is_refused(tmp_path, table):
    key = ".".join(["a"] * 2000)
    (tmp_path / "spec.toml").write_text(f'[data]\nsource = "digits"\n[{table}]\n{key} = [1]\n')
    with pytest.raises(InputError, match="nested more than 32 deep"):
        fedaudit.load_spec(tmp_path / "spec.toml")
