"""Every command's help, and the module that has its function.

Only the module of the command that runs is imported. So a command that needs no JAX has a module that imports none.
"""

from typing import NamedTuple


class Command(NamedTuple):
    module: str  # in `cli/`; its function has the command's name
    summary: str  # for the list of commands
    description: str
    examples: list[str]  # of its arguments


COMMANDS = {
    "train": Command(
        "commands",
        "train one model, or continue a run",
        "Train one model, or continue the run in --out.",
        [
            "",
            "--data.source rows.csv --data.label_column ill --out run",
            "run.toml --method.name fedavg --stop.time 60",
        ],
    ),
    "describe": Command(
        "describe_command",
        "summarise the data (Table 1), site by site",
        "Write Table 1 for each site and for all, and a page of plots. "
        "With --keys and --listen, ask the invited sites.",
        ["--data.source hospitals/ --data.label_column ill --out table", "run.toml --keys keys --listen 0.0.0.0:8443"],
    ),
    "evaluate": Command(
        "evaluate_command",
        "score a model on labelled rows, or on a text",
        "Print a model's scores on labelled rows, or a language model's loss on a text, as JSON. "
        "With --keys and --listen, ask the invited sites.",
        ["run rows.csv", "run other.txt", "run --keys keys --listen 0.0.0.0:8443 --out scores"],
    ),
    "protocol": Command(
        "protocol_command",
        "run a plan of analyses under one approval",
        "Run the analyses of a plan into one report, or continue them in --out. "
        "With --keys and --listen, ask the invited sites, which approve the plan once.",
        ["plan.toml --out rehearsal", "plan.toml --keys keys --listen 0.0.0.0:8443 --out study"],
    ),
    "compare": Command(
        "commands",
        "compare methods on the same fleet, data and seeds",
        "Run several methods on the same fleet, data and seeds, after tuning them if there is a search space.",
        ["--methods nowait_plus fedavg --stop.accuracy 0.9"],
    ),
    "report": Command(
        "report_command",
        "rebuild a report.html",
        "Rebuild the report.html of a run, a comparison or a protocol.",
        ["run"],
    ),
    "plan": Command(
        "commands",
        "show waiting and traffic, without training",
        "Show utilisation, waiting and traffic for each staleness threshold, without training.",
        ["--fleet.table devices.csv --thresholds 1 2 4"],
    ),
    "predict": Command(
        "commands",
        "print a model's predictions for a file",
        "Print a trained model's predictions for a file, as CSV.",
        ["run rows.csv --probabilities > risks.csv"],
    ),
    "generate": Command(
        "commands",
        "continue a text, or answer a chat",
        "Continue a text, or answer it with a model that was trained on chats. Only the new text is printed.",
        ['run "Once upon a time" --max-tokens 50'],
    ),
    "export": Command(
        "commands",
        "write a model for PEFT, transformers or ONNX",
        "Write a run's adapters for PEFT, its whole model for transformers, or a table's model as ONNX.",
        ["run --out adapter", "run --format transformers --out model", "run --format onnx --out model.onnx"],
    ),
    "measure": Command(
        "commands",
        "time a local step on this machine",
        "Measure the real time of a local step on this machine.",
        ["--model.name lenet --data.source fashion_mnist"],
    ),
    "fedscale": Command(
        "fedscale_command",
        "turn FedScale's tables into a fleet",
        "Turn FedScale's device tables into a fleet table and an availability table.",
        ["client_device_capacity client_behave_trace --out fleet"],
    ),
    "node": Command(
        "commands",
        "run a node of a Ray cluster",
        "Run a node of a Ray cluster until interrupted. Arguments after -- go to `ray start`.",
        ["north --head 10.0.0.1:6379", "south --join 10.0.0.1:6379"],
    ),
    "replay": Command(
        "commands",
        "recompute a run from its event log",
        "Recompute a run in the simulator from its events.jsonl, and compare the result with its saved model.",
        ["run"],
    ),
    "invite": Command(
        "invitation_commands",
        "write an invitation for a site",
        "Write a single-use invitation for a site. The first call makes the authority in --keys.",
        ["north --keys keys --url https://10.0.0.1:8443 --out north.inv"],
    ),
    "revoke": Command(
        "invitation_commands",
        "withdraw a site's access",
        "Shut a site out, also of a run that is going on.",
        ["north --keys keys"],
    ),
    "serve": Command(
        "site_commands",
        "coordinate the invited sites",
        "Coordinate the invited sites, or continue the run in --out. It needs no data.",
        ["run.toml --keys keys --listen 0.0.0.0:8443 --out run"],
    ),
    "join": Command(
        "site_commands",
        "take part in a study with this site's data",
        "Take part in a study with this site's own data, within the policy that is kept in --keys.",
        ["north.inv --keys keys --data rows.csv --dry-run"],
    ),
    "policy": Command(
        "policy_commands",
        "set what a site allows, and map its columns",
        "Change a site's policy, and show it. A running study that the new policy does not allow is stopped.",
        ["--keys keys --forbid-column hiv --rename alter=age"],
    ),
    "approve": Command(
        "policy_commands",
        "approve or refuse a study at a site",
        "Approve or refuse a study. Without its hash, show the study that waits and, at a terminal, ask.",
        ["--keys keys", "3f2a91c0 --keys keys --refuse"],
    ),
    "audit": Command(
        "policy_commands",
        "verify and summarise a site's audit log",
        "Check the chain of a site's audit log, and sum up its studies, decisions and messages.",
        ["--keys keys", "3f2a91c0 --keys keys --sent"],
    ),
    "helper": Command(
        "helper_command",
        "run the second party of secure aggregation",
        "Be the second party of secure aggregation, until interrupted. It needs its own authority in --keys.",
        ["--keys keys --listen 0.0.0.0:8444"],
    ),
}
