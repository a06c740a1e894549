"""Renders a row's prompt: through the chat template, or as typed."""

from typing import Any

from infer.engine.tokenizer.own_markers import untagged
from infer.engine.tokenizer.prompt_encoder import ChatEnding, Form, Prompt
from infer.jobs.core.tool_spec import Tool
from infer.jobs.requests.job_model import JobTokenizer
from infer.jobs.requests.parsed_row import Chat, Content, Filled, Verbatim

Text = str | Chat | Verbatim | Filled


class Prompts:
    def __init__(
        self,
        tokenizer: JobTokenizer,
        system: str | None,
        tools: list[Tool] | None = None,
        variables: dict[str, Any] | None = None,
    ) -> None:
        self.tokenizer = tokenizer
        self._encoder = tokenizer.encoder
        self._system = system
        self._tools = tools
        self._variables = variables

    def render(self, content: Text) -> Prompt:
        if isinstance(content, str):
            if self.stays_as_typed(content):
                return self._encoder.raw(content)
            return self._chat([{"role": "user", "content": content}])
        if isinstance(content, Filled):
            return self.of_template(content.template.render(content.values, may_be_empty=False))
        if isinstance(content, Verbatim):
            text = content.text
            return self._encoder.raw(text) if content.add_special_tokens else Prompt(text, Form.RENDERED)
        return self._chat(content.messages, content.ending)

    def of_template(self, tagged: str | Chat) -> Prompt:
        """What --template gives is a user's turn, unless the template itself, and not a value, opens a chat."""
        if isinstance(tagged, Chat):  # of --messages, in which every marker is text
            return self.render(tagged)
        if self.tokenizer.applies_template and not self._encoder.spells_a_chat(tagged):
            return self._chat([{"role": "user", "content": untagged(tagged)}])
        return self._encoder.filled(tagged)

    def echo(self, content: Content) -> str:
        """The text that an answer goes on from."""
        if isinstance(content, list):
            return str(self.tokenizer.backend.decode(content))
        if isinstance(content, Chat) and content.ending != "new turn":
            return str(content.messages[-1]["content"])
        return content.text if isinstance(content, Verbatim) else ""

    def stays_as_typed(self, text: str) -> bool:
        """No text counts as rendered under --system, or a row could take the job's instructions away."""
        return not self.tokenizer.applies_template or (not self._system and self._encoder.turns.is_rendered(text))

    def _chat(self, messages: list[dict[str, Any]], ending: ChatEnding | None = None) -> Prompt:
        if self._system and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": self._system}, *messages]
        return self._encoder.chat(messages, ending, self._variables, self._tools)
