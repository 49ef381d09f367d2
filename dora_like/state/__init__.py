"""Where XPs stand: `observe` gathers the facts, and `rules` turns them into Sheep."""
