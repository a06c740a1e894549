"""The fused decoder, which serves the families in families.py. Others run through hf/."""
