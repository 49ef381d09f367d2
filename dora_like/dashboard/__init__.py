"""`xp top`. `rounds` reads the registry, `overview` and `panes` turn that into text, and `app`
draws it and takes the keys."""
