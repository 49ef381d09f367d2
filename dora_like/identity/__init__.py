"""Which XP some arguments are: signatures, names and drift. See docs/identity.md."""
