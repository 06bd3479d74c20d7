"""The same as `fedjax-ssp compare`."""

import sys

from fedjax_ssp.cli import command

if __name__ == "__main__":
    sys.exit(command(["compare", *sys.argv[1:]]))
