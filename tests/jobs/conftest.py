import pytest

from infer.jobs.runtime.window import Window
from support.models import TOKENIZER


@pytest.fixture
def prompts(monkeypatch):
    """What the engine is given in this process, as text, in input order."""
    seen, open_row = [], Window.open

    def watched(window, row):
        seen.extend(TOKENIZER.decode(prompt.tolist(), skip_special_tokens=False) for prompt in row.prompts)
        return open_row(window, row)

    monkeypatch.setattr(Window, "open", watched)
    return seen
