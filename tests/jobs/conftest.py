import pytest

from infer.jobs.runtime.window import Window
from support.models import TOKENIZER


@pytest.fixture
def prompts(monkeypatch):
    """What the engine is given in this process, as text, in input order."""
    seen, open_row = [], Window.open

    def watched(window, task):
        seen.extend(TOKENIZER.decode(prompt.tolist(), skip_special_tokens=False) for prompt in task.prompts)
        return open_row(window, task)

    monkeypatch.setattr(Window, "open", watched)
    return seen
