"""Reads the LEAF format: JSON files with `users` and `user_data`."""

import json
import re
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from fedjax_ssp.config import Config
from fedjax_ssp.data.dataset import Dataset, Examples, Reading, TextInfo, natural_order
from fedjax_ssp.data.encoding import encode_text
from fedjax_ssp.data.sources.arrays import checked_inputs
from fedjax_ssp.data.sources.source import Source, path_of_test
from fedjax_ssp.errors import InputError
from fedjax_ssp.inputs.paths import suffix_of
from fedjax_ssp.inputs.text import read_text

# For each user, the file, the inputs and the labels of each of its entries.
_Users = dict[str, list[tuple[Path, list, list]]]
_MAX_TEXT = 10_000


def is_leaf(path: Path) -> bool:
    """Return whether this is a .json file, or a folder with train/*.json."""
    return (suffix_of(path) == ".json" and path.exists()) or any(path.glob("train/*.json"))


def read(config: Config, how: Reading) -> Dataset:
    """Read LEAF data. Each user is a device, and inputs that are text become codes of characters."""
    path, test_path = Path(config.data.source), path_of_test(config, "LEAF data", is_leaf)
    if path.is_dir():
        train, test = _users(sorted(path.glob("train/*.json"))), _users(sorted(path.glob("test/*.json")))
        if not train:
            raise InputError(f"{path}: a LEAF folder needs examples in train/*.json")
    else:
        train, test = _users([path]), {}
    if test_path:
        test = _users(sorted(test_path.glob("test/*.json")) if test_path.is_dir() else [test_path])
    for user, entries in train.items():
        if not any(x for _, x, _ in entries):
            raise InputError(f"{entries[0][0]}: device {user!r} has no examples")
    inputs = [example for entries in train.values() for _, x, _ in entries for example in x]
    alphabet = None
    shape = None
    if all(isinstance(example, str) for example in inputs):
        if all(re.search(r"\.(jpe?g|png)$", example, re.IGNORECASE) for example in inputs):
            raise InputError(f"{path}: x holds names of image files, as in CelebA. Save the pixels in an .npz.")
        if (longest := max(map(len, inputs))) > _MAX_TEXT:
            raise InputError(f"{path}: an x has {longest:,} characters, but the limit is {_MAX_TEXT:,}")
        alphabet = "".join(sorted(set().union(*inputs)))
        shape = (longest,)
        if not alphabet:
            raise InputError(f"{path}: every x is empty")
    examples = _examples(train, alphabet, shape)
    has_test = any(x for entries in test.values() for _, x, _ in entries)
    test_examples = _examples(test, alphabet, examples.x.shape[1:]) if has_test else None
    return Dataset(examples, test_examples, str(path), text=TextInfo(alphabet=alphabet))


def _users(files: list[Path]) -> _Users:
    """Read the files, and return the entries of each user."""
    users: _Users = defaultdict(list)
    for file in files:
        try:
            content = json.loads(read_text(file), object_pairs_hook=_without_repeats)
        except InputError:
            raise
        except KeyError as error:
            raise InputError(f"{file}: {error} appears twice in one table") from error
        except (ValueError, RecursionError) as error:
            raise InputError(f"{file}: not valid JSON; is it cut short? ({error})") from error
        entries = content.get("user_data") if isinstance(content, dict) else None
        if not isinstance(entries, dict) or not entries or not isinstance(content.get("users", []), list):
            raise InputError(f"{file}: not a LEAF file, which has a list users and a table user_data")
        listed: set[str] = set()
        for user in map(str, content.get("users", ())):
            if user in listed or user not in entries:
                problem = "is twice in users" if user in listed else "is in users but not in user_data"
                raise InputError(f"{file}: device {user!r} {problem}")
            listed.add(user)
        for user, entry in entries.items():
            if not (isinstance(entry, dict) and isinstance(entry.get("x"), list) and isinstance(entry.get("y"), list)):
                raise InputError(f"{file}: device {user!r} needs the lists x and y")
            if len(entry["x"]) != len(entry["y"]):
                raise InputError(f"{file}: device {user!r} has {len(entry['x'])} x but {len(entry['y'])} y")
            users[user].append((file, entry["x"], entry["y"]))
    return users


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Return the pairs as a dict, or raise KeyError for a repeated key. `json` would silently keep the last."""
    if len(table := dict(pairs)) < len(pairs):
        raise KeyError(Counter(key for key, _ in pairs).most_common(1)[0][0])
    return table


def _examples(users: _Users, alphabet: str | None, shape: tuple[int, ...] | None) -> Examples:
    """Join the users' entries. Every input must have `shape`, or the first input's shape if that is None."""
    inputs, devices = [], []
    labels: list[Any] = []
    for user in natural_order(users):
        for file, x, y in users[user]:
            if not x:
                continue
            origin = f"{file}, device {user!r}"
            if alphabet and shape and all(isinstance(example, str) for example in x):
                inputs.append(encode_text(x, alphabet, shape[0]))
            else:
                inputs.append(checked_inputs(origin, "x", x).astype(np.float32))
            shape = shape or inputs[0].shape[1:]
            if inputs[-1].shape[1:] != shape:
                raise InputError(f"{origin}: an x has shape {inputs[-1].shape[1:]}, but others have {shape}")
            if not all(isinstance(label, str) for label in y):
                checked_inputs(origin, "y", y)
            labels += y
            devices += [user] * len(y)
    return Examples(np.concatenate(inputs), labels, np.array(devices))  # type: ignore[arg-type]


LEAF = Source(lambda config: is_leaf(Path(config.data.source)), read, keys=("test",))
