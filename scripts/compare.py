"""The same as `fedjax-ssp compare`."""

import sys

from fedjax_ssp.cli import main

if __name__ == "__main__":
    sys.exit(main(["compare", *sys.argv[1:]]))
