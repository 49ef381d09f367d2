"""Tables, queries, diffs and plots."""
