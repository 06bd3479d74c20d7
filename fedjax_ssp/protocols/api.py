"""`protocol` for Python programs."""

from pathlib import Path

from fedjax_ssp.errors import InputError
from fedjax_ssp.inputs.paths import local_path


def protocol(
    plan: str | Path,
    *,
    out: str | Path,
    keys: str | Path | None = None,
    listen: str | None = None,
    helper: str | Path | None = None,
) -> dict[str, Path]:
    """Run the analyses of a plan into one report, and return the folder of each by its name.

    Args:
        plan: A TOML file with `title`, `purpose`, `investigator`, `expires`, shared keys, and each `[[analysis]]`.
        out: The folder to write, or to continue in.
        keys: The coordinator's folder of keys. Without it and `listen`, the plan is rehearsed on `data.source`.
        listen: The `HOST:PORT` on which to wait for the sites.
        helper: The helper's invitation, for secure aggregation.

    Raises:
        InputError: If the plan has a mistake, or a site refuses it.
        RunError: If an analysis cannot be finished. Those before it are saved.

    Example:
        >>> pd.DataFrame(x, columns=["age", "dose", "weight"]).assign(ill=y).to_csv("trial.csv", index=False)
        >>> plan = [
        ...     "title = 'Doses'",
        ...     "purpose = 'To learn whether the dose matters'",
        ...     "investigator = 'The statistics unit'",
        ...     "expires = 2099-12-31",
        ...     "data = { source = 'trial.csv', label_column = 'ill' }",
        ...     "analysis = [{ name = 'baseline', kind = 'describe' }]",
        ... ]
        >>> with open("plan.toml", "w") as file:
        ...     for line in plan:
        ...         print(line, file=file)
        >>> list(fs.protocol("plan.toml", out="doses"))
        ['baseline']
    """
    from fedjax_ssp.protocols.running import run_protocol  # it imports pandas

    if bool(keys) != bool(listen) or (helper and not keys):
        raise InputError("keys, listen: give both, to ask the invited sites")
    server = None
    if keys and listen:
        from fedjax_ssp.sites.coordinator.session import ServerAddress  # a rehearsal needs no extra

        server = ServerAddress(local_path(keys, "keys"), listen, local_path(helper, "helper") if helper else None)
    return run_protocol(local_path(plan, "plan"), local_path(out, "out"), server)
