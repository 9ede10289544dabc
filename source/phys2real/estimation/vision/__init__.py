"""A prior on the centre of mass, from photos and a vision-language model."""

DEFAULT_MODELS = {"anthropic": "claude-opus-5-6", "local": "Qwen/Qwen3-VL-8B-Instruct"}
QUERIES = 5
CONCURRENCY = 5
TIMEOUT = 180.0
"""By default, a photo is asked about this often, in so many requests at a time, which may each take this long [s]."""
