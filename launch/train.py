"""`python launch/train.py ARGS` is `codescout train ARGS`."""

import sys

from codescout_jax.cli.main import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]], prog_name="codescout")
