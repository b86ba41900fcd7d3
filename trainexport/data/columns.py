"""What every kind of table has in common."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from trainexport.data.values import Spool


@dataclass(frozen=True)
class Column:
    """``name`` is empty where the file gives none. A list column has ``list_size`` values in each row."""

    name: str
    numeric: bool = True
    list_size: int | None = None


class Table(Protocol):
    path: Path
    columns: list[Column]
    warnings: list[str]  # about whatever was not taken as an example; complete after ``read``

    def read(self, wanted: Mapping[str, Sequence[int]], spools: Mapping[str, Spool]) -> None:
        """Append the columns at the ``wanted`` positions to each input's spool."""
        ...
