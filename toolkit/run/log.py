"""metrics.jsonl: one JSON object a line, each with its `stage` and `step`."""

import json
from pathlib import Path
from typing import Any

from toolkit.errors import InputError
from toolkit.run.files import atomic_path
from toolkit.run.trackers import Mirror

METRICS_FILE = "metrics.jsonl"


class MetricsLog:
    """A run's metrics file, which can be rewound when the run resumes.

    Args:
        path: The metrics.jsonl file. The first write creates it.

    Attributes:
        mirror: The tracker callbacks, which receive every change.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.mirror = Mirror()

    def append(self, record: dict[str, Any]) -> None:
        """Append a record to the file, and send it to the tracker.

        Args:
            record: `stage`, `step` and the metrics by name.
        """
        with self.path.open("a") as stream:
            stream.write(json.dumps(record) + "\n")
        self.mirror.append(record)

    def read(self) -> list[dict[str, Any]]:
        """Return every record. Blank lines and a truncated last line are skipped."""
        lines = self.path.read_bytes().rstrip().splitlines() if self.path.exists() else []
        records = []
        for number, line in enumerate(lines, 1):
            if record := _parse_record(line):
                records.append(record)
            elif line.strip() and number < len(lines):
                raise InputError(
                    f"line {number} of {self.path} is not a JSON object with a stage and a step: "
                    "repair or delete that line"
                )
        return records

    def rewind(self, stage: str, step: int) -> None:
        """Delete the records that a resumed stage will write again.

        Args:
            stage: Name of the stage.
            step: The last update count to keep.
        """
        records = [row for row in self.read() if row["stage"] != stage or row["step"] <= step]
        with atomic_path(self.path) as temporary_path:
            temporary_path.write_text("".join(json.dumps(row) + "\n" for row in records))
        self.mirror.rewind(stage, step)


def _parse_record(line: bytes) -> dict[str, Any] | None:
    try:
        record = json.loads(line)
    except ValueError:
        return None
    return record if isinstance(record, dict) and record.keys() >= {"stage", "step"} else None
