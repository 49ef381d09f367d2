"""`python -m` of this module is another copy of the running program."""

if __name__ == "__main__":
    from dora_like.runtime.xp import running_main

    running_main()()
