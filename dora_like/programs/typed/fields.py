"""Dataclasses and pydantic models, seen in one way. pydantic itself is never imported."""

import dataclasses
import types
import typing
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Annotated, Any, Literal

from dora_like.errors import XPError
from dora_like.identity.signature import jsonable

REQUIRED: Any = dataclasses.MISSING
_TAG_NAMES = ("kind", "type", "name")


@dataclasses.dataclass(frozen=True)
class Field:
    name: str
    annotation: Any
    default: Callable[[], Any]  # Gives REQUIRED if there is none.
    help: str
    keyword: str  # What the constructor calls it. Empty if the class computes it.


def is_pydantic(kind: Any) -> bool:
    return hasattr(kind, "model_fields") and hasattr(kind, "model_validate")


def is_model(kind: Any) -> bool:
    is_class = typing.get_origin(kind) is None and isinstance(kind, type)
    return is_class and (dataclasses.is_dataclass(kind) or is_pydantic(kind))


def options_of(annotation: Any) -> list[Any]:
    """The members of a union, or the one type."""
    origin = typing.get_origin(annotation)
    if hasattr(annotation, "__supertype__"):  # A NewType.
        return options_of(annotation.__supertype__)
    if type(annotation).__name__ == "TypeAliasType":
        return options_of(annotation.__value__)
    if origin is Annotated:
        return options_of(typing.get_args(annotation)[0])
    if origin in (typing.Union, types.UnionType):
        return [option for each in typing.get_args(annotation) for option in options_of(each)]
    return [annotation]


def fields_of(model: Any) -> dict[str, Field]:
    return _read_fields(model)


@cache
def _read_fields(model: Any) -> dict[str, Field]:
    if is_pydantic(model):
        return {name: _pydantic_field(name, info) for name, info in model.model_fields.items()}
    try:
        hints = typing.get_type_hints(model)
    except NameError as error:
        raise XPError(
            f"cannot read the types of {model.__name__}: {error}. Define it at the top of a module."
        ) from None
    return {
        each.name: _dataclass_field(each, hints[each.name]) for each in dataclasses.fields(model)
    }


def _dataclass_field(field: dataclasses.Field[Any], annotation: Any) -> Field:
    factory: Any = field.default_factory
    default = (lambda: field.default) if factory is REQUIRED else factory
    keyword = field.name if field.init else ""
    return Field(field.name, annotation, default, field.metadata.get("help", ""), keyword)


def _pydantic_field(name: str, info: Any) -> Field:
    # A factory that reads other fields has no value of its own.
    has_none = info.is_required() or getattr(info, "default_factory_takes_validated_data", False)
    default = (
        (lambda: REQUIRED) if has_none else partial(info.get_default, call_default_factory=True)
    )
    alias = getattr(info.validation_alias, "choices", [info.validation_alias])[0]
    keyword = alias if isinstance(alias, str) else name
    return Field(name, info.annotation, default, info.description or "", keyword)


@dataclasses.dataclass
class Section:
    """A field that holds a nested config. With several `variants`, the field `tag` picks one."""

    variants: dict[Any, Any]  # Classes, by the JSON value of their tag.
    tag: str | None
    optional: bool

    def tag_of(self, model: Any) -> Any:
        return next((value for value, each in self.variants.items() if each is model), None)


def section_of(field: Field) -> Section | None:
    options = options_of(field.annotation)
    models = [option for option in options if option is not type(None)]
    if not models or not all(map(is_model, models)):
        return None
    optional = len(models) < len(options)
    family = models if len(models) > 1 else list(dict.fromkeys(_with_subclasses(models[0])))
    for tag in _possible_tags(family):
        variants: dict[Any, Any] = {}
        for model in family:
            for value in _tag_values(fields_of(model).get(tag)):
                variants.setdefault(value, model)
        tagged = set(variants.values())
        if tagged >= set(models) if len(models) > 1 else tagged - set(models):
            return Section(variants, tag, optional)
    if len(models) > 1:
        raise XPError(
            f"nothing tells the variants of {field.name} apart. Give each class a field such as "
            f'`kind: Literal["{models[0].__name__.lower()}"]`.'
        )
    return Section({None: models[0]}, None, optional)


def _with_subclasses(model: Any) -> Iterator[Any]:
    yield model
    for subclass in model.__subclasses__():
        yield from _with_subclasses(subclass)


def _possible_tags(family: list[Any]) -> list[str]:
    fields = [field for model in family for field in fields_of(model).values()]
    literal = [
        field.name
        for field in fields
        if typing.get_origin(field.annotation) is Literal
        and len(typing.get_args(field.annotation)) == 1
    ]
    named = [name for name in _TAG_NAMES if any(field.name == name for field in fields)]
    return list(dict.fromkeys(literal + named)) if len(family) > 1 else []


def _tag_values(field: Field | None) -> list[Any]:
    if field is None:
        return []
    default = field.default()
    if default is not REQUIRED and isinstance(jsonable(default), str | int):
        return [jsonable(default)]
    is_literal = typing.get_origin(field.annotation) is Literal
    values = typing.get_args(field.annotation) if is_literal else ()
    return [jsonable(value) for value in values] if len(values) == 1 else []


def paths_of(model: Any, parents: tuple[Any, ...] = ()) -> Iterator[tuple[str, Field, Any]]:
    """Every dotted path that some choice of variants has, with its field and that field's class."""
    for name, field in fields_of(model).items():
        yield name, field, model
        if section := section_of(field):
            for variant in dict.fromkeys(section.variants.values()):
                if variant not in (*parents, model):
                    for path, inner, owner in paths_of(variant, (*parents, model)):
                        yield f"{name}.{path}", inner, owner


def leaves_of(config: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """By each object's own class, so that a subclass's fields are not lost."""
    for name in fields_of(type(config)):
        value = getattr(config, name, None)
        if is_model(type(value)):
            yield from leaves_of(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value
