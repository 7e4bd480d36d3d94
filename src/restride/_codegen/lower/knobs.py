"""What a schedule leaves open, and so what a tuner may try."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self


def knob(default: float, *others: float) -> Any:
    """A field whose other values are worth trying, the most promising first."""
    return dataclasses.field(default=default, metadata={"values": (default, *others)})


@dataclass(frozen=True)
class Knobs:
    @classmethod
    def from_changes(cls, changes: Mapping[str, float]) -> Self:
        """Stored results may come from anywhere, so a value that no tuner would have tried is ignored."""
        known = {}
        for field in dataclasses.fields(cls):
            value, values = changes.get(field.name), field.metadata.get("values")
            if values and value in values:
                known[field.name] = values[values.index(value)]
            elif not values and type(value) is int:
                known[field.name] = value
        return cls(**known)

    @property
    def changes(self) -> dict[str, float]:
        values = ((field, getattr(self, field.name)) for field in dataclasses.fields(self))
        return {field.name: value for field, value in values if value != field.default}

    @classmethod
    def all(cls) -> Iterator[Self]:
        """Every combination, from the default outwards."""
        knobs = {field.name: field.metadata["values"] for field in dataclasses.fields(cls) if field.metadata}
        for picks in sorted(
            itertools.product(*(range(len(values)) for values in knobs.values())), key=_unusualness
        ):
            yield cls(
                **{name: values[pick] for (name, values), pick in zip(knobs.items(), picks, strict=True)}
            )


def _unusualness(picks: tuple[int, ...]) -> tuple[int, ...]:
    return sum(pick + 1 for pick in picks if pick), *picks[::-1]
