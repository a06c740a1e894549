"""Whole jobs on templates and tokenizers with habits of their own. tests/engine/tokenizer has each habit in detail."""

from tokenizers import Tokenizer, processors

from support.fakes import FAKE_MACHINERY
from support.models import TOKENIZER, random_model, token
from support.openai import completions
from support.templates import ASK, answer, call, result, template

PARTS = "{% for p in m.content %}{{ p.text.split('</think>')[-1] }}{% endfor %}"
CALLS = "{% if 'tool_calls' in m %}{{ m.thinking }}:{{ m.tool_calls[0].function.arguments + '' }}{% endif %}"


def test_chats_reach_a_template_in_the_form_that_it_reads(job, prompts):
    job.put("t.jinja", template(PARTS + CALLS, PARTS))
    chats = [
        [ASK, answer("A", tool_calls=[]), ASK],
        [ASK, answer(None, reasoning="T", tool_calls=[call()]), result("2")],
        [ASK, answer("<think>T</think>A")],
        [ASK, answer("A", reasoning="T")],
    ]
    job.write([{"messages": chat} for chat in chats])
    job.fake_run(chat_template="t.jinja")
    assert [prompt.removeprefix("<|user|>Q<|end|><|assistant|>") for prompt in prompts] == [
        "A<|end|><|user|>Q<|end|><|assistant|>",
        'T:{"a": 1}<|end|><|tool|>2<|end|><|assistant|>',
        "<think>T</think>A",
    ]
    assert "leaves out the reasoning" in job.records("out.jsonl")[3]["error"]["message"]


def test_a_tokenizer_that_appends_an_eos_ends_no_prompt_with_it(job, prompts):
    job.model = random_model(job.folder / "model")
    tokenizer = Tokenizer.from_str(TOKENIZER.to_str())
    ends = [(each, token(each)) for each in ("<s>", "</s>")]
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A </s>", special_tokens=ends)
    tokenizer.save(str(job.model / "tokenizer.json"))
    job.write([{"prompt": "Hi"}, {"prompt": "0123456789"}, completions(max_tokens=2)])
    options = "--raw", "--max-tokens", 2, "--truncate", "right", "--max-model-len", 8
    job.run_inline(*options, machinery=FAKE_MACHINERY)
    assert prompts == ["<s>Hi", "<s>01234", "<s>Hi"]
    assert job.records()[0]["prompt_tokens"] == 3
