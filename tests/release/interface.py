"""Lists all that fedaudit offers to programs. To freeze a release: python interface.py > FILE."""

import inspect

import typer.main

import fedaudit
import fedaudit.flower
from fedaudit.cli.app import app
from fedaudit.cli.schema import _spec_schema


def offered():
    """One line for each name, method, argument, command, flag and key."""
    for module in (fedaudit, fedaudit.flower):
        for name in module.__all__:
            yield from _python(f"{module.__name__}.{name}", getattr(module, name))
    for name, command in typer.main.get_command(app).commands.items():
        yield f"command {name}"
        yield from (f"command {name} {o}" for p in command.params for o in p.opts if o[0] == "-")
    schema = _spec_schema()
    yield from _keys("spec", schema, schema["$defs"])
    for table in schema["$defs"].values():
        if defense := table.get("properties", {}).get("name", {}).get("const"):
            yield from _keys(f"defense {defense}", table, schema["$defs"])


def _python(name, value):
    yield name
    if inspect.isclass(value):
        own = [kind for kind in value.mro() if kind.__module__.startswith("fedaudit")]
        members = {m for kind in own for m in (*vars(kind), *inspect.get_annotations(kind))}
        for member in members:
            if not member.startswith(("_", "model_")):
                yield from _python(f"{name}.{member}", getattr(value, member, None))
        value = None if hasattr(value, "model_fields") else value.__init__
    if inspect.isfunction(value) or inspect.ismethod(value):
        for place, argument in enumerate(inspect.signature(value).parameters.values()):
            yield f"{name}({argument.name})"
            if argument.kind is argument.POSITIONAL_OR_KEYWORD:
                yield f"{name}({argument.name} at {place})"


def _keys(place, table, tables):
    for key, value in table.get("properties", {}).items():
        yield f"{place}.{key}"
        if "$ref" in value:
            yield from _keys(f"{place}.{key}", tables[value["$ref"].rpartition("/")[2]], tables)
        yield from (f"{place}.{key} = {choice}" for choice in value.get("enum", ()))


if __name__ == "__main__":
    print("\n".join(sorted(set(offered()))))
