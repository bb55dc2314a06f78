"""`Record`: the read-only base of every result. It has typed fields, and is also the JSON of itself."""

from dataclasses import dataclass, field, fields
from typing import Any, NoReturn


@dataclass(frozen=True, eq=False)
class Record(dict[str, Any]):
    """Subclass it with `@dataclass(frozen=True, eq=False)`.

    It is a dict only so that it can be indexed and `json.dumps` takes it. Its keys are those of `summary`.
    """

    def __post_init__(self) -> None:
        dict.update(self, self.summary())

    def summary(self) -> dict[str, Any]:
        """Return the figures as a dict that `json.dumps` takes. They are what the command prints with `--json`."""
        # A result with fields that are not JSON, such as tensors, overrides this.
        return {
            entry.name: value
            for entry in fields(self)
            if not entry.name.startswith("_")
            and ((value := getattr(self, entry.name)) is not None or not entry.metadata.get("optional"))
        }

    def __eq__(self, other: object) -> bool:
        """Equal to a plain dict with the same content. Two records must also have one type, and share any tensors."""
        if isinstance(other, Record):
            outside_json = [entry.name for entry in fields(self) if entry.name[0] != "_" and entry.name not in self]
            if type(other) is not type(self) or any(vars(self)[name] is not vars(other)[name] for name in outside_json):
                return False
        return dict.__eq__(self, other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __reduce__(self) -> tuple[Any, ...]:
        """pickle and copy would otherwise fill in the keys one by one, which is refused."""
        return _blank, (type(self),), (vars(self), dict(self))

    def __setstate__(self, state: tuple[dict[str, Any], dict[str, Any]]) -> None:
        attributes, keys = state
        vars(self).update(attributes)
        dict.update(self, keys)

    def _refuse_change(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(f"A {type(self).__name__} is read-only. Call dict() on it for a copy that you can change.")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse_change


def _blank(kind: type[Record]) -> Record:
    return dict.__new__(kind)


def optional() -> Any:
    """The default of a field that only some results have. While it is None, it is left out of the JSON."""
    return field(default=None, metadata={"optional": True})
