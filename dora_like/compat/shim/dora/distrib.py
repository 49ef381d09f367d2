import sys

from dora_like import distrib

# The module itself, so that a program that patches it patches what we call.
sys.modules[__name__] = distrib
