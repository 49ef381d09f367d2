"""`@typed_main(Config)`: XPs from a dataclass or a pydantic model."""

import json
import os
import re
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, reduce
from types import ModuleType
from typing import Any

from dora_like.conf import DoraConfig, SlurmConfig
from dora_like.errors import XPError, did_you_mean
from dora_like.identity.comparison import same
from dora_like.identity.schema import Description
from dora_like.identity.signature import PLAIN, digest, jsonable, refuse_if_unstable, signed
from dora_like.programs.argparse.main import FlagMain, FlagSchema, program_arguments
from dora_like.programs.typed.build import SWITCHED_OFF, Building
from dora_like.programs.typed.fields import (
    REQUIRED,
    Field,
    fields_of,
    is_model,
    leaves_of,
    paths_of,
    section_of,
)
from dora_like.programs.typed.values import from_data, from_text, to_data, type_name
from dora_like.runtime.xp import XP

_FLAG = re.compile(r"--[^\W\d]")


class TypedSchema(FlagSchema):
    def __init__(self, model: Any, dora: DoraConfig, slurm: SlurmConfig | None) -> None:
        super().__init__(dora, slurm)
        self._model = model

    @cached_property
    def _paths(self) -> dict[str, list[tuple[Field, Any]]]:
        """Each path's field and class, in every variant that has it."""
        paths: dict[str, list[tuple[Field, Any]]] = {}
        for path, field, owner in paths_of(self._model):
            paths.setdefault(path, []).append((field, owner))
        return paths

    def _path(self, name: str) -> str:
        wanted = name.replace("-", "_")
        if wanted in self._paths:
            return wanted
        matches = [path for path in self._paths if path.endswith(f".{wanted}")]
        if len(matches) > 1:
            raise XPError(f"--{name} could be --{' or --'.join(matches)}. Give the whole name.")
        if not matches:
            known = {*self._paths, *(path.rpartition(".")[2] for path in self._paths)}
            advice = did_you_mean(f"--{wanted}", (f"--{each}" for each in known))
            advice = advice or " `xp run -- --help` lists them."
            raise XPError(f"the program has no argument --{name}.{advice}")
        return matches[0]

    def _flags(self, argv: Sequence[str]) -> dict[str, list[str]]:
        """The words given for each path. The last flag wins."""
        flags: dict[str, list[str]] = {}
        words = None
        for argument in argv:
            if _FLAG.match(argument):
                name, has_value, value = argument[2:].partition("=")
                path = self._path(name)
                flags = {k: v for k, v in flags.items() if not path.startswith(f"{k}.")}
                flags[path] = [value] if has_value else []
                words = None if has_value else flags[path]
            elif words is None:
                raise XPError(f"{argument!r} follows no flag. Arguments look like --key value.")
            else:
                words.append(argument)
            if " ".join(flags[path]).lower() in SWITCHED_OFF:
                flags = {k: v for k, v in flags.items() if not k.startswith(f"{path}.")}
        return flags

    def describe(self, argv: Sequence[str]) -> Description:
        flags = self._flags(argv)
        building = Building(self._model, flags)
        building.refuse_unused()
        leaves, objects = {}, {}
        changed: dict[str, Any] = dict.fromkeys(building.switched_on, True)
        for key, value in leaves_of(building.config):
            leaves[key] = jsonable(value)
            if type(value) not in PLAIN:
                leaves[key], objects[key] = self._signed(key, value, flags.get(key))
            if key in building.defaults:
                default = building.defaults[key]
                if default is REQUIRED or not same(
                    *(jsonable(v, "classes") for v in (default, value))
                ):
                    changed[key] = leaves[key]
        given = {key: leaves[key] for key in leaves if key in building.defaults}
        hidden = self.excluded_among({**leaves, **changed})
        config = {key: value for key, value in leaves.items() if key not in hidden}
        delta = [(key, value) for key, value in changed.items() if key not in hidden]
        excluded = {key: value for key, value in changed.items() if key in hidden}
        arguments = [[k, v] for k, v in sorted({**given, **changed}.items()) if k not in hidden]
        named = frozenset(given) - hidden
        computed = frozenset(config)
        objects = {key: entry for key, entry in objects.items() if entry and key in config}
        return Description(
            list(argv), delta, config, config, named, arguments, excluded, computed, objects=objects
        )

    def _signed(self, key: str, value: Any, typed: list[str] | None) -> tuple[Any, list[str]]:
        plain, with_classes = jsonable(value), jsonable(value, "classes")
        if typed and with_classes == plain:
            return signed(value, typed)
        if typed:
            return to_data(self._paths[key][0][0].annotation, value), []
        return plain, ["", digest(json.dumps(with_classes))] if with_classes != plain else []

    def build(self, argv: Sequence[str], values: Mapping[str, Any]) -> Any:
        config = Building(self._model, self._flags(self.reproduce(argv, values))).config
        # No flag reaches what the class computes, and a validator may change what a flag gives.
        for key, value in list(leaves_of(config)):
            if key in values and not same(jsonable(value), values[key]):
                *parents, name = key.split(".")
                owner = reduce(getattr, parents, config)
                field, recorded = fields_of(type(owner))[name], values[key]
                with suppress(ValueError):
                    recorded = from_data(field.annotation, recorded)
                object.__setattr__(owner, name, recorded)
        return config

    def to_argv(self, values: Mapping[str, Any]) -> list[str]:
        return [flag for key, value in values.items() for flag in self._bind(str(key), value)]

    def _bind(self, key: str, value: Any) -> Iterator[str]:
        path = self._path(key)
        fields = [field for field, _ in self._paths[path]]
        if section_of(fields[0]) and (isinstance(value, Mapping) or is_model(type(value))):
            if not isinstance(value, Mapping):
                inner = fields_of(type(value)).values()
                value = {each.name: getattr(value, each.name) for each in inner if each.keyword}
            if not value:  # No field would switch it on.
                yield f"--{path}=true"
            yield from self.to_argv({f"{path}.{name}": item for name, item in value.items()})
            return
        refuse_if_unstable(key, value)
        plain = to_data(fields[0].annotation, value)
        text = plain if isinstance(plain, str) else json.dumps(plain)
        if plain is None and all(field.annotation is str for field in fields):
            raise XPError(f"--{path} takes str, not None.")
        with suppress(ValueError):
            # Quotes keep "none" or "3" from meaning what another member of a union would read.
            read = jsonable(from_text(fields[0].annotation, text))
            if isinstance(plain, str) and read != plain:
                quoted = json.dumps(plain)
                if jsonable(from_text(fields[0].annotation, quoted)) == plain:
                    text = quoted
        yield f"--{path}={text}"

    def merge(self, argv: Sequence[str], later: Sequence[str]) -> list[str]:
        return _written(self._flags([*argv, *later]))

    def reproduce(self, argv: Sequence[str], values: Mapping[str, Any]) -> list[str]:
        if not values:
            return list(argv)
        known = {key: value for key, value in values.items() if key in self._paths}
        flags = self._flags([*argv, *self.to_argv(known)])
        unused = Building(self._model, flags).unused
        return _written({path: words for path, words in flags.items() if path not in unused})

    def without_excluded(self, argv: Sequence[str]) -> list[str]:
        flags = self._flags(argv)
        leaves = dict(leaves_of(Building(self._model, flags).config))
        dropped = self.excluded_among(flags)
        for path in flags.keys() - dropped:
            if hasattr(leaves.get(path), "get_secret_value"):  # It is pydantic's SecretStr.
                raise XPError(f"its argument {path} is a secret. Add the key to `exclude`")
        kept = {path: words for path, words in flags.items() if path not in dropped}
        return _written(kept) if dropped else list(argv)

    def all_values(self, xp: XP) -> Iterable[tuple[str, Any]]:
        return leaves_of(self.build(xp.argv, xp.values))

    def call(self, function: Callable[..., Any], xp: XP, values: Mapping[str, Any]) -> Any:
        with program_arguments(xp.argv):
            return function(self.build(xp.argv, values))

    def declares_defaults(self, module: ModuleType, source: str) -> bool:
        owners = {owner for fields in self._paths.values() for _, owner in fields}
        return any(base.__module__ == module.__name__ for each in owners for base in each.__mro__)

    def bypasses(self, argv: Sequence[str]) -> bool:
        return "--help" in argv or "-h" in argv

    def bypass(self, function: Callable[..., Any], argv: Sequence[str]) -> None:
        lines = ["usage: [--FIELD VALUE ...]   (a field's last name is enough if it is unique)"]
        if function.__doc__:
            lines += ["", " ".join(function.__doc__.split())]
        lines += ["", *_help(self._model, "", None, "  ", ())]
        print("\n".join(lines))


def _help(model: Any, prefix: str, base: Any, indent: str, seen: tuple[Any, ...]) -> Iterator[str]:
    for name, field in fields_of(model).items():
        if not field.keyword:
            continue
        default = field.default() if base is None else getattr(base, name)
        section, path = section_of(field), prefix + name
        if section is None:
            note = (
                "required" if default is REQUIRED else f"default: {json.dumps(jsonable(default))}"
            )
            yield f"{indent}--{path} {type_name(field.annotation)}  ({note})"
        elif section.optional:
            yield f"{indent}--{path} true|none  (default: {'none' if default is None else 'true'})"
        margin = indent + "    "
        yield from textwrap.wrap(field.help, 100, initial_indent=margin, subsequent_indent=margin)
        for tag, variant in section.variants.items() if section and model not in seen else ():
            is_usual, inner = type(default) is variant, indent
            if section and section.tag:
                yield f"{indent}with --{path}.{section.tag} {tag}{' (the default)' * is_usual}:"
                inner = margin
            own = default if is_usual else None
            yield from _help(variant, f"{path}.", own, inner, (*seen, model))


def _written(flags: Mapping[str, list[str]]) -> list[str]:
    return [
        argument
        for path, words in flags.items()
        for argument in ([f"--{path}={words[0]}"] if len(words) == 1 else [f"--{path}", *words])
    ]


def typed_main(
    config: type,
    *,
    dir: str | os.PathLike[str] = "./outputs",
    exclude: Sequence[str] = (),
    slurm: SlurmConfig | None = None,
    shared: str | os.PathLike[str] | None = None,
    **dora_config: Any,
) -> Callable[[Callable[..., Any]], FlagMain]:
    """Decorate `main(cfg)`, which gets a validated `config`. Other keywords are `DoraConfig`'s."""
    if not is_model(config):
        raise XPError(
            f"typed_main needs a dataclass or a pydantic (2.x) model, not {config!r}: "
            "write `@typed_main(Config)`."
        )
    dora = DoraConfig().update({"dir": dir, "exclude": exclude, "shared": shared, **dora_config})
    return lambda main: FlagMain(main, TypedSchema(config, dora, slurm))
