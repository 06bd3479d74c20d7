"""The same as `fedjax-ssp train`."""

import sys

from fedjax_ssp.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
