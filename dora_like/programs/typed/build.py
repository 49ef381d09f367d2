"""Building a typed config from flags, one section at a time."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

from dora_like.errors import XPError
from dora_like.identity.signature import jsonable
from dora_like.programs.typed.fields import (
    REQUIRED,
    Field,
    Section,
    fields_of,
    is_model,
    is_pydantic,
    section_of,
)
from dora_like.programs.typed.values import from_words, has_own_syntax, type_name

SWITCHED_OFF = ("none", "null", "false")


class Building:
    """`unused` ends as the flags that belong to no selected variant. `defaults` holds what each
    used flag replaced, and `switched_on` the optional sections that are None by default."""

    def __init__(self, model: Any, flags: Mapping[str, list[str]]) -> None:
        self.unused = dict(flags)
        self.defaults: dict[str, Any] = {}
        self.switched_on: list[str] = []
        self.selected: dict[str, Any] = {}
        self.config = self._model(model, "", None)

    def _model(self, model: Any, prefix: str, base: Any) -> Any:
        """`base` is the parent's default for this section, whose values replace the class's."""
        values = {}
        for name, field in fields_of(model).items():
            path = prefix + name
            if not field.keyword:
                continue
            inherits = base is not None and name in getattr(base, "model_fields_set", [name])
            default = deepcopy(getattr(base, name)) if inherits else field.default()
            if section := section_of(field):
                values[field.keyword] = self._section(section, path, default)
            elif path in self.unused:
                self.defaults.setdefault(path, default)
                values[field.keyword] = self._value(field, path, is_pydantic(model))
            elif inherits:
                values[field.keyword] = default
            elif default is REQUIRED and not is_pydantic(model):
                raise XPError(f"--{path} is required.")
        try:
            return model.model_validate(values) if is_pydantic(model) else model(**values)
        except ValueError as error:
            raise XPError(f"the config is not valid: {_explain(error, prefix)}.") from None

    def _value(self, field: Field, path: str, is_validated: bool) -> Any:
        words = self.unused.pop(path)
        try:
            return from_words(field.annotation, words)
        except ValueError:
            if is_validated and len(words) == 1 and has_own_syntax(field.annotation):
                return words[0]
            given = repr(" ".join(words)) if words else "nothing"
            raise XPError(f"--{path} takes {type_name(field.annotation)}, not {given}.") from None

    def _section(self, section: Section, path: str, default: Any) -> Any:
        switch = " ".join(self.unused[path]).lower() if path in self.unused else None
        self.unused.pop(path, None)
        if switch in SWITCHED_OFF and section.optional:
            self.defaults[path] = default
            self.selected[path] = "none"
            return None
        if switch not in (None, "", "true"):
            example = f"--{path}.{section.tag or 'FIELD'}"
            raise XPError(f"--{path} is a section. Set its fields, as in {example}.")
        if default is None:
            if switch is None and not any(key.startswith(f"{path}.") for key in self.unused):
                return None
            self.switched_on.append(path)
        model = self._variant(section, path, default)
        return self._model(model, f"{path}.", default if type(default) is model else None)

    def _variant(self, section: Section, path: str, default: Any) -> Any:
        usual = type(default) if is_model(type(default)) else None
        if section.tag is None:
            return usual or section.variants[None]
        flag, choices = f"{path}.{section.tag}", ", ".join(map(str, section.variants))
        if flag not in self.unused:
            if usual is None:
                raise XPError(f"--{flag} is required. Choose from {choices}.")
            self.selected[flag] = section.tag_of(usual)
            return usual
        text = " ".join(self.unused[flag])
        for value, model in section.variants.items():
            if str(value).lower() == text.lower():
                self.unused[flag] = [str(value)]
                self.selected[flag] = value
                self.defaults[flag] = jsonable(getattr(default, section.tag, None))
                return model
        raise XPError(f"--{flag} cannot be {text!r}. Choose from {choices}.")

    def refuse_unused(self) -> None:
        for path in self.unused:
            for flag, value in reversed(self.selected.items()):
                if path.startswith(f"{flag if value == 'none' else flag.rpartition('.')[0]}."):
                    raise XPError(f"--{path} is not a field of the selected --{flag}={value}.")
            raise XPError(f"--{path} cannot be set: its class computes it.")


def _explain(error: Any, prefix: str) -> str:
    if not hasattr(error, "errors"):
        return str(error).rstrip(".")
    problems = []
    for problem in error.errors():
        where = (prefix + ".".join(map(str, problem["loc"]))).rstrip(".")
        problems.append((f"--{where}: " if where else "") + problem["msg"])
    return "; ".join(problems)
