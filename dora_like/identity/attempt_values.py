"""What an XP's attempts got besides its recorded config. Nothing here does I/O."""

from dataclasses import replace

from dora_like.identity.comparison import Changes, Difference, Request, only_resolved, same
from dora_like.identity.outside import Supplier, are_comparable
from dora_like.registry.records import Config


def after_start(
    request: Request, config: Config, found: Difference, is_first: bool, resumes: bool
) -> Config:
    """Once an attempt has got the config of `request`. The first defines what the XP ran with."""
    today, declared = request.description, request.setting.declared
    ran, was = config.ran_with(declared), config.ran_with(declared, resolved=True)
    if is_first:
        # A value that `keep` has given in place of an interpolation does not replace its text.
        texts = [key for key in config.outside if "${" in str(ran.get(key))]
        pinned = [key for key in texts if same(was[key], today.config.get(key))]
        own = [*found.machine_dependent, *pinned]
        values = {**today.config, **{key: ran[key] for key in own}}
        resolved = only_resolved(values, {**today.resolved, **{key: was[key] for key in own}})
        outside = {key: config.outside[key] for key in pinned} | today.outside
        config = Config(
            config.argv, config.delta, values, resolved, groups=today.groups,
            objects=today.objects, program=config.program, outside=outside,
        )  # fmt: skip
    else:
        later = {key: value for key, value in today.config.items() if key not in ran}
        config = replace(config, later={**config.later, **later})
    return _with_own_values(request, config, found, resumes)


def _with_own_values(request: Request, config: Config, found: Difference, resumes: bool) -> Config:
    """Record what the machine and the environment have given an attempt."""
    today, was = request.description, config.ran_with(request.setting.declared, resolved=True)
    local, outside, mixed = dict(config.local), dict(config.outside), dict(config.mixed)
    keys = {*found.machine_dependent, *config.local, *today.from_variables}
    for key in sorted(keys & was.keys() & today.config.keys()):
        local[key] = now = today.resolved[key]
        if same(now, was[key]):
            del local[key]
        if request.supplier_of(key) is not Supplier.ENVIRONMENT:
            continue
        before, now = outside.get(key, was[key]), today.outside.get(key, now)
        if resumes and are_comparable(before, now) and not same(before, now):
            mixed[key] = [*mixed.get(key, [before]), now]
        outside[key] = now
    return replace(config, local=local, outside=outside, mixed=mixed)


def changed_on_resuming(request: Request, config: Config) -> Changes:
    """Return the values from the environment that differ from those of the XP's last attempt."""
    today, ran = request.description, request.setting.declared.translated(config.outside)
    pairs = {
        key: (old, today.outside.get(key, today.resolved[key]))
        for key, old in ran.items()
        if key in today.config and request.supplier_of(key) is Supplier.ENVIRONMENT
    }
    return {key: pair for key, pair in pairs.items() if are_comparable(*pair) and not same(*pair)}
