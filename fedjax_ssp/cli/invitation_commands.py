"""The commands with which a coordinator lets sites in, and shuts them out."""

from argparse import Namespace

from fedjax_ssp.inputs.text import for_terminal
from fedjax_ssp.net.trust.authority import Authority


def invite(options: Namespace) -> None:
    invitation = Authority(options.keys).invite(options.name, options.url, 86400 * options.days, options.out)
    print(
        for_terminal(
            f"Wrote {options.out}. Hand it to {invitation.name} privately; it works once, for {options.days:g} days."
        )
    )
    print(f"The authority's fingerprint is {invitation.fingerprint}")


def revoke(options: Namespace) -> None:
    Authority(options.keys).revoke(options.name)
    print(for_terminal(f"Revoked {options.name}."))
