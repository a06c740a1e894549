"""The errors that a user can cause. Each message says what is wrong and what to do."""


class Refusal(Exception):
    """The job as a whole cannot be run as asked."""


class BadRow(Exception):
    """One row cannot be run. It gets an error record, and the job goes on."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message
