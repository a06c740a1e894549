"""The errors that a user can cause. Each message says what is wrong and what to do."""


class Refusal(Exception):
    """The job as a whole cannot be run as asked."""


class Unavailable(Exception):
    """A server has a fault that should pass, and has not passed in the time that it was given."""


class BadRow(Exception):
    """One row cannot be run. It gets an error record, and the job goes on."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message


def prompt_too_long(tokens: str, context: int) -> BadRow:
    return BadRow(
        "prompt_too_long",
        f"the prompt has {tokens} tokens, and the context holds {context} with the answer. Shorten the prompt",
    )
