"""Recording what an attempt uses. `startup` does the observing, in each of its Pythons."""
