import json

from infer.engine.tokenizer.tokenizer import load_vocabulary
from support.models import random_model


def configure(model, name="tokenizer_config.json", **keys):
    path = model / name
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | keys))


def test_a_response_template_is_loaded_and_cached(tmp_path):
    model = random_model(tmp_path / "model")
    assert load_vocabulary(model).response_template is None
    rules = {"start_anchor": "<|im_start|>assistant\n", "fields": {"content": {"close": "<|im_end|>"}}}
    configure(model, response_template=rules)
    assert [load_vocabulary(model).response_template for _ in ("fresh", "cached")] == [rules, rules]
