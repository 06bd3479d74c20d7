"""The same as `fedjax-ssp train`."""

import sys

from fedjax_ssp.cli import command

if __name__ == "__main__":
    sys.exit(command(["train", *sys.argv[1:]]))
