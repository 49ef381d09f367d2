"""The code that runs inside users' Pythons, to see what they use.

A command's Python may lack dora_like, and be as old as 3.8. So these modules need only the standard
library, and import each other by relative names. `path/sitecustomize.py` loads them there.
"""
