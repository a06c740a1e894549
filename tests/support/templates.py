"""Small chat templates, each with one habit that real ones have, and the chats to try them on."""

from datetime import datetime

from tokenizers import AddedToken, Tokenizer

from infer.engine.tokenizer.chat_template import ChatTemplate
from infer.engine.tokenizer.prompt_encoder import PromptEncoder
from infer.engine.tokenizer.tokenizer import Vocabulary
from support.models import TOKENIZER

ASK = {"role": "user", "content": "Q"}
ADD = {"name": "add", "description": "Adds", "parameters": {"type": "object", "properties": {"a": {"type": "integer"}}}}
TOOLS = [{"type": "function", "function": ADD}]


def template(assistant="{{ m.content }}", other="{{ m.content }}", *, head="", asking=""):
    """The bodies of an assistant's turn and of any other, in turns that are marked as the tiny models' are."""
    return (
        head + "{% for m in messages %}<|{{ m.role }}|>{% if m.role == 'assistant' %}" + assistant + "{% else %}"
        + other + "{% endif %}<|end|>{% endfor %}{% if add_generation_prompt %}<|assistant|>" + asking + "{% endif %}"
    )  # fmt: skip


def answer(content="", **fields):
    return {"role": "assistant", "content": content, **fields}


def call(name="add", **fields):
    return {"type": "function", "function": {"name": name, "arguments": {"a": 1}}, **fields}


def result(content, **fields):
    return {"role": "tool", "content": content, **fields}


def encoder_with(source, added=(), special=()):
    """An encoder over the tiny models' tokenizer with these further tokens, and that tokenizer."""
    tokenizer = Tokenizer.from_str(TOKENIZER.to_str())
    tokenizer.add_tokens([AddedToken(each, normalized=False) for each in added])
    tokenizer.add_special_tokens([AddedToken(each, normalized=False) for each in special])
    return PromptEncoder(Vocabulary(tokenizer, {}, source), ChatTemplate(source, {}, datetime(2030, 1, 2))), tokenizer


def prompt_of(source, messages, **options):
    return encoder_with(source)[0].chat(messages, **options).text


def transformers_prompt(source, messages, **options):
    from transformers.utils.chat_template_utils import render_jinja_template

    continued = messages[-1]["role"] == "assistant"
    ending = {"continue_final_message": continued, "add_generation_prompt": not continued}
    return render_jinja_template([messages], chat_template=source, **ending, **options)[0][0]
