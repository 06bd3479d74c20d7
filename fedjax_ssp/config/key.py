"""The properties that a config key declares where it is defined."""

from dataclasses import dataclass, fields, replace
from typing import ClassVar, Literal

from pydantic import BaseModel, ConfigDict


@dataclass(frozen=True)
class Key:
    """How the rest of the package treats a key. Write it in the key's annotation, as `Annotated[int, Key(...)]`.

    Each default is the cautious choice, so a key states only where it can be treated more freely. A new key needs
    `added_later=True`, and often nothing else. `config.keys_where` finds the keys with a property.
    """

    # What a change of the value invalidates.
    in_approval: bool = True
    """Another value needs a new approval at a site and, in `[data]` and `[privacy]`, a newly paid count."""
    added_later: bool = False
    """Sites had stored hashes before the key existed. It is hashed only when set, so that those hashes still match."""
    fixed_on_resume: bool = True
    """A resumed run refuses another value. A file's path is not fixed, since the file's content is compared."""
    binds_device_state: bool = True
    """A real device refuses to read a state that it saved under another value."""
    compiled: Literal["constant", "traced", "in user's method", "never"] = "constant"
    """How the value reaches the compiled programs. Only a change of a "constant" always compiles them anew.

    A "traced" number of `[method]` is an argument of the programs. "in user's method" is a constant only for a method
    that the user wrote. "never" is for values that the host uses, or passes on in a table with a row for each device.
    """
    is_switch: bool = False
    """The default leaves a feature out of the compiled programs, so switching it on or off compiles them anew."""

    # What the value means.
    holds: Literal["value", "path", "hub model", "code", "code options", "columns", "expressions"] = "value"
    """What the value may name. A site checks each kind against its policy, and relative paths are resolved.

    A "hub model" is a name on the Hugging Face hub, or a folder. "code" is `package.module:name` or a built-in name,
    and "code options" are passed to such code. "columns" are those whose values a study would use.
    "expressions" are shown in an approval, and `config.expressions` has them parsed.
    """
    may_be_url: bool = False
    """The path may be a `gs://` or `s3://` URL."""
    replaced_by: str | None = None
    """If that other key is given later, as a flag is after a file, this key is dropped."""

    # Served studies.
    sent: bool = True
    """The coordinator sends the value to the sites. A site refuses a config that sets any other key."""
    simulated: bool = False
    """The key stands in for the sites' own data or machines, so a served study drops it."""

    # Reading data.
    read_with_files: bool = False
    """The key acts while files are read, so it cannot change what `load_data` has already returned."""
    kept_for_new_rows: bool = False
    """`evaluate` reads new rows with the value that the model was trained with."""

    # Other commands than training.
    accepted_by: tuple[Literal["newton", "describe", "evaluate"], ...] = ()
    """The analyses that obey the key, or pass over it so that one config can serve several commands."""
    newton_only: bool = False
    """Training refuses the key."""
    per_method: bool = False
    """The methods in a comparison may each have their own value."""
    federated_only: bool = False
    """The references of a comparison, `pooled` and `alone`, train with the key's default."""

    def updated(self, other: "Key") -> "Key":
        """Return these properties, overridden by those in which `other` differs from the defaults."""
        values = {field: getattr(other, field.name) for field in fields(other)}
        return replace(self, **{field.name: value for field, value in values.items() if value != field.default})


class Section(BaseModel):
    """A table of the config. The docstring under each key is its help and its entry in the manual."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)

    every_key: ClassVar[Key] = Key()
    """The properties that all keys of the section share. A key's own `Key` adds to them."""

    @classmethod
    def properties_of(cls, name: str) -> Key:
        """Return all that the section and the key's annotation declare."""
        properties = cls.every_key
        for annotation in cls.model_fields[name].metadata:
            if isinstance(annotation, Key):
                properties = properties.updated(annotation)
        return properties
