"""The command `fedscale`."""

from argparse import Namespace

from fedjax_ssp.fleet.fedscale import convert


def fedscale(options: Namespace) -> None:
    devices = convert(options.capacity, options.trace, options.out, options.batch_size, options.days, options.devices)
    print(f"Wrote the tables of {devices:,} devices in {options.out}")
