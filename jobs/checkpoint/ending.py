"""How the last run ended. It spares `status` and a finished job the reading of the journal."""

from contextlib import suppress
from dataclasses import asdict, dataclass

from infer.jobs.checkpoint.folder import JobFolder, read_hint
from infer.jobs.status import Status


@dataclass(frozen=True)
class Ending:
    status: Status
    output_stamp: list[int] | None  # of OUT, if it then had a record for every finished row
    stalls: int  # in a row, with no progress between them

    @classmethod
    def read(cls, folder: JobFolder) -> "Ending | None":
        with suppress(KeyError, TypeError, AttributeError):
            stored = read_hint(folder.ending) or {}
            return cls(Status.from_dict(stored["status"]), stored["output_stamp"], stored["stalls"])
        return None

    def save(self, folder: JobFolder) -> None:
        folder.write_json(folder.ending, asdict(self))
