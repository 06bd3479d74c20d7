"""Parses the command line. Every config key is also a flag, which pydantic-settings makes."""

import argparse
import importlib
import json
import re
import tomllib
from collections.abc import Callable, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from pydantic_settings import BaseSettings, CliSettingsSource, SettingsError

from fedjax_ssp.cli.help import FIRST_EXAMPLES, KeysHelp, Parser
from fedjax_ssp.cli.registry import COMMANDS
from fedjax_ssp.config import KEYS, Config, code_references, flatten, load_config, with_keys
from fedjax_ssp.config.problems import nearest_key
from fedjax_ssp.config.reference import sections
from fedjax_ssp.errors import InputError, as_input_error
from fedjax_ssp.inputs import plugins
from fedjax_ssp.inputs.paths import as_url, local_path
from fedjax_ssp.storage.folder import RunFolder

_AddCommand = Callable[..., argparse.ArgumentParser]
_FLAGS = {"out": "--out", "keys": "--keys", "data": "--data", "helper": "--helper", "own_config": "--config"}


class _Flags(BaseSettings, Config):  # type: ignore[misc]
    pass


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    """Return the options. They include the `command` to call and, if the command takes one, its `config`."""
    parser = Parser(
        "fedjax-ssp",
        description="Federated learning on devices (clients) of unequal speed.",
        examples=FIRST_EXAMPLES,
        add_help=False,
    )
    parser.add_argument("-h", "--help", action="help", help=argparse.SUPPRESS)
    parser.add_argument("--version", action="version", version=version("fedjax-ssp"), help=argparse.SUPPRESS)
    subparsers = parser.add_subparsers(title=argparse.SUPPRESS, required=True, metavar="COMMAND [ARGUMENTS]")
    parser.usage = "%(prog)s [--version] COMMAND ..."

    def add(name: str, takes_config: bool) -> argparse.ArgumentParser:
        command = COMMANDS[name]
        sub = subparsers.add_parser(
            name, help=command.summary, description=command.description, examples=command.examples, allow_abbrev=False
        )
        sub.set_defaults(command_name=name, flags=None)
        if takes_config or name in ("predict", "generate", "export", "replay", "evaluate"):
            sub.add_argument("--trust-code", action="store_true", help="run any code that a run's config.toml names")
        if takes_config:
            sub.add_argument(
                "config_file", nargs="?", type=Path, metavar="CONFIG.toml", help="flags override this file"
            )
            sub.usage = "%(prog)s [CONFIG.toml] [options] [--SECTION.KEY VALUE ...]"
            about = "list the config's keys, each of which is a flag"
            sub.add_argument(
                "--help-keys", action=KeysHelp, nargs="?", choices=sections(), metavar="SECTION", help=about
            )
            if name in arguments[:1] and not {"-h", "--help"} & set(arguments):
                sub.set_defaults(flags=_add_config_flags(sub))
        return sub

    _add_training_commands(add)
    evaluate = _add_analysis_commands(add)
    _add_model_commands(add)
    node = _add_fleet_commands(add)
    _add_site_commands(add)
    _add_policy_commands(add)

    if "evaluate" in arguments[:1] and not {"-h", "--help"} & set(arguments):
        evaluate.set_defaults(flags=_add_config_flags(evaluate))
    if arguments[:1] == ["node"]:
        end = arguments.index("--") if "--" in arguments else len(arguments)
        node.set_defaults(ray_options=arguments[end + 1 :])
        arguments = arguments[:end]
    options, unknown = parser.parse_known_args(arguments)
    if unknown:
        word = unknown[0].partition("=")[0]
        if word.startswith("--") and word[2:] in flatten(Config()):
            raise InputError(f"{word}: is a config key, and {options.command_name} takes none as a flag")
        advice = nearest_key(word.lstrip("-"), flatten(Config())).replace("mean ", "mean --")
        raise InputError(f"{word}: unknown argument.{advice}")
    if options.command_name == "compare" and "seed" in options:
        raise InputError("--seed: compare runs each of --seeds")
    _check_paths(options)
    # Before the config is read, since that may put the user's folders on the path that libraries import from.
    module = importlib.import_module(f"fedjax_ssp.cli.{COMMANDS[options.command_name].module}")
    options.command = getattr(module, options.command_name)
    if options.command_name == "evaluate":
        options.given = _keys_from_flags(options)
    elif options.flags:
        options.config = _load_config(options.config_file, _keys_from_flags(options), options.trust_code)
    return options


def _check_paths(options: argparse.Namespace) -> None:
    """Refuse the paths that cannot be used, and turn the URLs that the command takes into `Url`s."""
    # A coordinator's folder records what the sites have been asked, so it must never lag behind them.
    writes_to_disk = options.command_name in ("fedscale", "protocol") or getattr(options, "keys", None)
    for name, path in vars(options).items():
        if isinstance(path, Path):
            flag = _FLAGS.get(name, name.replace("_", " "))
            may_be_url = name == "folder" or (name == "out" and not writes_to_disk)
            if not (url := may_be_url and as_url(path, flag)):
                local_path(path, flag)
            setattr(options, name, url or path.expanduser())


def _add_training_commands(add: _AddCommand) -> None:
    train = add("train", takes_config=True)
    train.add_argument("--out", type=Path, metavar="DIR", help="the run folder or its URL; default: new in runs/")
    train.add_argument("--distributed", action="store_true", help="let JAX find the other hosts, as on a TPU pod")

    compare = add("compare", takes_config=True)
    compare.add_argument(
        "--methods", nargs="+", metavar="NAME", help="methods, pooled, alone, or names from [compare.settings]"
    )
    compare.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2], metavar="N", help="default: 0 1 2")
    compare.add_argument(
        "--tune",
        type=_positive(int),
        metavar="N",
        help="tune each method with N trials; the search space has a default",
    )
    compare.add_argument("--out", type=Path, metavar="DIR", help="default: a new folder under runs/")

    report = add("report", takes_config=False)
    report.add_argument("folder", type=Path, metavar="DIR")

    plan = add("plan", takes_config=True)
    plan.add_argument("--thresholds", nargs="+", type=int, metavar="N", help="default: 1 2 3 4 8 and the config's")

    replay = add("replay", takes_config=False)
    replay.add_argument("folder", type=Path, metavar="DIR")
    replay.add_argument("--data", metavar="FILE", help="all devices' rows, if each device had its own file")


def _add_analysis_commands(add: _AddCommand) -> argparse.ArgumentParser:
    """Add `describe`, `evaluate` and `protocol`, and return the parser of `evaluate`."""
    describe = add("describe", takes_config=True)
    describe.add_argument("--out", type=Path, metavar="DIR", help="default: a new folder under runs/")

    evaluate = add("evaluate", takes_config=False)
    evaluate.usage = "%(prog)s DIR [FILE] [options] [--data.KEY VALUE ...]"
    evaluate.add_argument("folder", type=Path, metavar="DIR")
    evaluate.add_argument(
        "file",
        nargs="?",
        type=Path,
        metavar="FILE",
        help="a table, text or token file, a folder of them, an .npz or images",
    )
    evaluate.add_argument("--out", type=Path, metavar="DIR", help="for the scores and a page of plots")
    protocol = add("protocol", takes_config=False)
    protocol.add_argument("plan", type=Path, metavar="PLAN.toml")
    protocol.add_argument("--out", type=Path, metavar="DIR", help="to write or continue; default: new under runs/")
    protocol.add_argument("--helper", type=Path, metavar="FILE", help="the helper's invitation, for secure aggregation")
    for sub in (describe, evaluate, protocol):
        sub.add_argument("--keys", type=Path, metavar="DIR", help="the coordinator's keys folder, to run at sites")
        sub.add_argument("--listen", metavar="HOST:PORT", help="the address to listen on for the sites")

    _add_personal_weights_flag(evaluate)
    return evaluate


def _add_model_commands(add: _AddCommand) -> None:
    predict = add("predict", takes_config=False)
    predict.add_argument("folder", type=Path, metavar="DIR")
    predict.add_argument("file", type=Path, metavar="FILE", help="a table, an .npz, an image or a folder of them")
    predict.add_argument("--probabilities", action="store_true", help="add a column p_LABEL for each class")
    predict.add_argument(
        "--explain", action="store_true", help="add each row's largest contributions, for a linear model or a scorecard"
    )
    predict.add_argument("--keep", action="extend", nargs="+", default=[], metavar="COLUMN", help="copy these columns")

    generate = add("generate", takes_config=False)
    generate.add_argument("folder", type=Path, metavar="DIR")
    generate.add_argument("prompt", metavar="PROMPT")
    generate.add_argument("--max-tokens", type=int, default=100, metavar="N", help="default: 100")
    generate.add_argument("--temperature", type=float, default=0.0, metavar="T", help="default: 0, which is greedy")
    generate.add_argument("--seed", type=int, default=0, metavar="N", help="the seed for sampling; default: 0")
    generate.add_argument("--chat", action="store_true", help="use the chat template, even if tuned on plain text")
    generate.add_argument("--system", metavar="TEXT", help="a system message to put before the prompt")

    export = add("export", takes_config=False)
    export.add_argument("folder", type=Path, metavar="DIR")
    export.add_argument(
        "--out", type=Path, required=True, metavar="PATH", help="the folder to write, or the file for onnx"
    )
    export.add_argument(
        "--format", choices=("peft", "transformers", "onnx"), help="default: peft for adapters, onnx for a table"
    )

    for sub in (predict, generate, export):
        _add_personal_weights_flag(sub)


def _add_personal_weights_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", metavar="NAME", help="use this device's personal weights (model.personal)")


def _add_fleet_commands(add: _AddCommand) -> argparse.ArgumentParser:
    """Add `measure`, `fedscale` and `node`, and return the parser of `node`."""
    add("measure", takes_config=True)

    fedscale = add("fedscale", takes_config=False)
    fedscale.add_argument("capacity", type=Path, help="the client_device_capacity file")
    fedscale.add_argument("trace", type=Path, nargs="?", help="the client_behave_trace file")
    fedscale.add_argument("--out", type=Path, required=True, metavar="DIR", help="for devices.csv and online.csv")
    fedscale.add_argument("--batch-size", type=_positive(int), default=32, help="examples in a step; default: 32")
    fedscale.add_argument("--days", type=_positive(float), default=7, help="how long the traces repeat; default: 7")
    fedscale.add_argument("--devices", type=_positive(int), help="keep only this many, from the first")

    node = add("node", takes_config=False)
    node.add_argument("name", help="as in the fleet table's node column")
    role = node.add_mutually_exclusive_group(required=True)
    role.add_argument("--head", metavar="HOST:PORT", help="start a cluster at this machine's own address")
    role.add_argument("--join", metavar="HOST:PORT", help="join the cluster whose head has this address")

    return node


def _add_site_commands(add: _AddCommand) -> None:
    invite, revoke = (add(name, takes_config=False) for name in ("invite", "revoke"))
    serve, join = add("serve", takes_config=True), add("join", takes_config=False)
    helper = add("helper", takes_config=False)
    for sub in (invite, revoke):
        sub.add_argument("name", metavar="NAME", help="the site's name")
    for sub in (invite, revoke, serve, join, helper):
        sub.add_argument("--keys", type=Path, required=True, metavar="DIR", help="this party's keys folder")
    invite.add_argument("--url", required=True, metavar="https://HOST:PORT", help="where the site reaches the server")
    invite.add_argument("--out", type=Path, required=True, metavar="FILE", help="the invitation file to write")
    invite.add_argument("--days", type=_positive(float), default=7, help="days until it expires; default: 7")
    for sub in (serve, helper):
        sub.add_argument("--listen", required=True, metavar="HOST:PORT", help="the address, such as 0.0.0.0:8443")
    for sub in (serve, join):
        sub.add_argument("--helper", type=Path, metavar="FILE", help="the helper's invitation, for secure aggregation")
    serve.add_argument("--out", type=Path, metavar="DIR", help="the run folder; default: a new one under runs/")
    join.usage = "%(prog)s [FILE] --keys DIR (--data PATH | --trainer NAME) [options]"
    join.add_argument(
        "invitation", nargs="?", type=Path, metavar="FILE", help="the invitation; needed only the first time"
    )
    join.add_argument("--data", type=Path, metavar="PATH", help="this site's table, .npz, text or images")
    join.add_argument("--trainer", metavar="NAME", help="this site's own training code: package.module:factory")
    join.add_argument("--stay", action="store_true", help="keep running, and serve each study once it is approved")
    join.add_argument("--dry-run", action="store_true", help="show what the site would disclose, and send nothing")
    join.add_argument(
        "--allow",
        action="append",
        default=[],
        metavar="NAME",
        help="code, a pretrained model or a tokenizer that the coordinator may name",
    )
    join.add_argument(
        "--config",
        dest="own_config",
        type=Path,
        metavar="CONFIG.toml",
        help="refuse a study whose [data] keys differ from this file's",
    )
    join.add_argument(
        "--allow-column", action="append", metavar="NAME", help="allow a column that looks like an identifier"
    )
    join.add_argument("--group-column", metavar="NAME", help="the column that identifies a person, or none")
    join.add_argument("--classes", nargs="+", metavar="LABEL", help="labels that may be disclosed, however rare")
    join.add_argument(
        "--max-epsilon", type=_positive(float), metavar="E", help="require DP-SGD, with at most this epsilon"
    )
    join.add_argument(
        "--max-delta", type=_positive(float), metavar="D", help="the delta for --max-epsilon; default: 1e-5"
    )
    join.add_argument(
        "--secure-sum", type=_positive(int), metavar="K", help="require secure aggregation over K or more sites"
    )
    join.add_argument(
        "--account",
        type=Path,
        metavar="FILE",
        help="the privacy account; default: privacy.json in --keys",
    )
    join.add_argument("--accelerators", type=_positive(int), metavar="N", help="shard the model over N accelerators")
    join.add_argument("--url", metavar="https://HOST:PORT", help="override the invitation's address")
    _add_allow_small_cells(join)


def _add_allow_small_cells(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--allow-small-cells", action="store_true", help="let a regression with rare levels be approved automatically"
    )


def _add_policy_commands(add: _AddCommand) -> None:
    policy, approve, audit = (add(name, takes_config=False) for name in ("policy", "approve", "audit"))
    for sub in (policy, approve, audit):
        sub.add_argument("--keys", type=Path, required=True, metavar="DIR", help="the site's keys folder")
    approve.add_argument("study", nargs="?", metavar="STUDY", help="the study's hash; approves it without asking")
    approve.add_argument("--refuse", action="store_true", help="refuse the study, and stop it if it is running")
    approve.add_argument("--list", action="store_true", help="show every study, and decide nothing")
    audit.add_argument("study", nargs="?", metavar="STUDY", help="the hash of the only study or protocol to show")
    audit.add_argument("--sent", action="store_true", help="show every value that this site has sent in it")
    policy.usage = "%(prog)s --keys DIR [options]"
    several: dict[str, Any] = {"action": "extend", "nargs": "+", "default": []}
    policy.add_argument("--forbid-column", **several, metavar="NAME", help="no study may use these columns")
    policy.add_argument("--only-columns", **several, metavar="NAME", help="no study may use any other column")
    policy.add_argument("--smallest-cell", type=int, metavar="K", help="the minimum cell size of any study; default: 5")
    policy.add_argument(
        "--studies", **several, metavar="KIND", help="allow only these: describe, newton, train, evaluate"
    )
    policy.add_argument("--auto-approve", **several, metavar="KIND", help="approve these kinds automatically")
    _add_allow_small_cells(policy)
    policy.add_argument("--rename", **several, metavar="OWN=THEIRS", help="rename a column to the studies' name")
    policy.add_argument(
        "--recode",
        action="append",
        nargs="+",
        default=[],
        metavar=("COLUMN", "OWN=THEIRS"),
        help="map a column's values to the studies' codes",
    )
    policy.add_argument("--convert", **several, metavar="COLUMN=FACTOR", help="convert a unit; with an offset: 1.8+32")


def _load_config(file: Path | None, given: dict[str, Any], trust_code: bool) -> Config:
    """Return the config from the file and the flags. A run folder's config may run code only if it is trusted."""
    config = load_config(file, given)
    if file and (folder := RunFolder(file.parent)).manifest.exists() and file.name == folder.config.name:
        folder.read_config(trust_code, keys=[key for key in flatten(config) if key not in given])
        if "runtime.module_folder" in given:
            plugins.search_folder(config.runtime.module_folder)
        elif not trust_code and Path(config.runtime.module_folder or "").is_relative_to(folder.path):
            config = with_keys(config, {"runtime.module_folder": None})
        return _with_module_folder(config, None)
    plugins.search_folder(file and file.parent)
    plugins.search_folder(config.runtime.module_folder)
    return _with_module_folder(config, file)


def _with_module_folder(config: Config, file: Path | None) -> Config:
    """Record where the user's modules are, so that the copy of the config in the run folder finds them."""
    if config.runtime.module_folder or not code_references(config):
        return config
    return with_keys(config, {"runtime.module_folder": str(file.parent if file else Path())})


def _positive(kind: Callable[[str], Any]) -> Callable[[str], Any]:
    """Return an argparse type that accepts positive numbers of this kind."""

    def positive_number(text: str) -> Any:
        if not 0 < kind(text) < 10**12:
            raise ValueError
        return kind(text)

    return positive_number


def _add_config_flags(parser: argparse.ArgumentParser) -> CliSettingsSource:
    """Add a flag for every config key, and return the source that converts their values."""
    keys = flatten(Config())

    def add_argument(target: Any, flag: str, **options: Any) -> None:
        default = keys.get(flag.removeprefix("--"), ...)
        if default is ...:  # a whole section as JSON
            return
        if isinstance(default, list | dict) or flag in ("--data.missing", "--data.class_weights"):
            options |= {"action": "extend", "nargs": "+"}
        if isinstance(default, bool) or flag == "--data.pixels":
            options |= {"nargs": "?", "const": "true"}
        target.add_argument(flag, **options)

    return CliSettingsSource(_Flags, root_parser=parser, add_argument_method=add_argument, cli_hide_none_type=True)


def _keys_from_flags(options: argparse.Namespace) -> dict[str, Any]:
    """Return the config keys that the flags set, with their values."""
    keys = flatten(Config())
    given: dict[str, Any] = {}
    expressions: dict[str, Any] = {}
    for key, text in vars(options).items():
        if key == "faults.devices" and len(text) == 1 and text[0].isdecimal():
            given[key] = int(text[0][:100])  # a count; the id 2 is written [2]
        elif key in ("data.levels", "data.missing") and all(re.match(r"[^=\[{]+=", word) for word in text):
            # NAME=A,B,C. With nothing after the sign, the list is empty.
            pairs = (word.partition("=") for word in text)
            given[key] = {name: [item for item in items.strip("[]").split(",") if item] for name, _, items in pairs}
        elif key in keys and KEYS[key].holds == "expressions":
            expressions[key] = _expressions(key, text, keys[key])
        elif key in keys:
            try:
                given |= flatten(options.flags(parsed_args={key: text})())
            except (SettingsError, RecursionError) as error:
                hint = "; give JSON, or NAME=VALUE for a single value" if isinstance(keys[key], dict) else ""
                raise InputError(f"--{key}: cannot read {str(text)[:200]}{hint}") from error
    # The values in a table have no declared type, so `momentum=0.9` is read as in TOML.
    typed = {key: _parse_table_values(value) if isinstance(value, dict) else value for key, value in given.items()}
    return typed | expressions


def _expressions(key: str, words: Any, default: Any) -> Any:
    """Return the value of a key of expressions, whose commas, quotes and brackets are their own.

    JSON is read too, since no expression begins with a square or a curly bracket.
    """
    if default is None:
        return None if words in ("null", "None") else words
    if len(words) == 1 and words[0].lstrip().startswith(("[", "{")):
        with as_input_error(f"--{key}: cannot read {words[0][:200]} as JSON"):
            return json.loads(words[0])
    if isinstance(default, list):
        return words
    definitions = {}
    for word in words:
        name, sign, expression = word.partition("=")
        if not sign or expression.startswith("=") or name.endswith(("<", ">", "!")):
            raise InputError(f"--{key}: expected NAME=EXPRESSION, in quotes if it has spaces, but got {word[:200]!r}")
        definitions[name.strip()] = expression.strip()
    return definitions


def _parse_table_values(table: dict[str, Any]) -> dict[str, Any]:
    def typed(value: Any) -> Any:
        try:
            return tomllib.loads(f"value = {value}")["value"] if isinstance(value, str) else value
        except (ValueError, RecursionError):
            return value

    return {name: typed(value) for name, value in table.items()}
