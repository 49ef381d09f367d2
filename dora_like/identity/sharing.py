"""The arguments that other people get for an XP, from `xp export` or the `shared` folder."""

from collections.abc import Sequence

from dora_like.errors import XPError
from dora_like.identity.schema import Description, Schema
from dora_like.identity.secrets import Secrets, named_words
from dora_like.identity.signature import delta_text


def public_argv(schema: Schema, argv: Sequence[str], secrets: Secrets) -> list[str]:
    """Return arguments that give the same signature, and hold no excluded value and no secret.
    Where there are none, the XPError has a clause that says why."""
    try:
        full = schema.describe(argv)
    except XPError:  # Its words might quote an excluded value.
        raise XPError("the program no longer accepts its arguments") from None
    public = schema.without_excluded(argv)
    if public != full.argv and not _gives(schema, public, full):
        raise XPError(
            "its arguments do not give its signature without the excluded ones. Give each "
            "excluded key a default, and let no other key depend on it"
        )
    secrets = secrets.with_those_in([*full.excluded.items(), *named_words(argv)])
    typed = [(key, full.config[key]) for key in sorted(full.named)]
    for key, value in (*named_words(public), *typed):
        if secrets.value(key, value) != value:
            raise XPError(
                f"{f'its argument {key}' if key else 'an argument'} holds a secret. Add the key "
                "to `exclude`, or pass the secret in the environment"
            )
    return public


def _gives(schema: Schema, argv: list[str], wanted: Description) -> bool:
    try:
        found = schema.describe(argv)
    except XPError:
        return False
    return found.sig == wanted.sig and delta_text(found.delta) == delta_text(wanted.delta)
