"""A prior on the centre of mass, from photos and a vision-language model.

`queries` writes the questions, sends them and checks each reply. `pooling` combines the replies into one prior.
`claude` and `local` are the two providers. Their default models have not been tested: the API client is tested against
a loopback server, and the local provider with a small model whose answers are useless as priors.
"""

DEFAULT_MODELS = {"anthropic": "claude-opus-5-6", "local": "Qwen/Qwen3-VL-8B-Instruct"}
QUERIES = 5
CONCURRENCY = 5
TIMEOUT = 180.0
"""The defaults: the queries for each photo, the requests in flight at once, and each one's time limit [s]."""
