"""The models. To add a family to the fused decoder, see families/. Any other runs through transformers, in hf/."""
