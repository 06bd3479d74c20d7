from fedjax_ssp.cli import command

raise SystemExit(command())
