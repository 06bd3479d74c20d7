"""What a protocol discloses besides its analyses."""

from fedjax_ssp.disclosure.studies.declarations import STATUS, Output

TABLE_VERSION = Output(
    "Version of the table",
    ("offer.fingerprint",),
    "A hash of the file, which shows that it is the same for all the analyses of a protocol.",
    "The hash is made with a key that stays here, so nobody else can test a guess against it.",
)
OF_PROTOCOL = (STATUS, TABLE_VERSION)
