"""`python train.py ...` is `flax-inception train ...`."""

import sys

from flax_inception.cli import main

if __name__ == "__main__":
    sys.argv.insert(1, "train")
    main()
