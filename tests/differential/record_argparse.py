"""Record Dora's answers: `python record_argparse.py PYTHON`, where PYTHON has dora-search."""

import gzip
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
ASK = """
import json, sys
from argparse_cases import answers
from dora import argparse_main
print(json.dumps(list(answers(argparse_main, sys.argv[1]))))
"""

if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        python = Path(sys.argv[1]).absolute()
        text = subprocess.check_output([python, "-B", "-c", ASK, folder], cwd=HERE)
    (HERE.parent / "fixtures/dora_argparse.json.gz").write_bytes(gzip.compress(text, mtime=0))
