"""Makes the scripted backend respond to detection requests as each kind of server does."""

LITELLM_MODEL = {"id": "smol", "created": 1677610602, "owned_by": "openai"}
MODELS = {
    "llama.cpp": {"id": "smol", "owned_by": "llamacpp", "meta": {"n_ctx": 2048}},
    "vllm": {"id": "smol", "owned_by": "vllm", "max_model_len": 2048},
    "ollama": {"id": "smol:latest", "owned_by": "library"},
    "litellm": LITELLM_MODEL,
    "ogx": {"id": "smol", "owned_by": "ogx"},
    "xai": {"id": "smol", "owned_by": "xai"},
    "openai": {"id": "smol", "owned_by": "openai-internal"},
}


def emulate_server(backend, kind, route=None):
    """`route` is LiteLLM's `litellm_params` for the model."""
    backend.on("GET", "/v1/models", lambda request: {"data": [MODELS[kind]]})
    if kind == "ollama":
        loaded_models = []
        backend.on("GET", "/api/ps", lambda request: {"models": loaded_models})
        model = {"name": "smol:latest", "context_length": 2048}
        backend.on("POST", "/api/generate", lambda request: loaded_models.append(model) or {"done_reason": "load"})
    if route:
        backend.on("GET", "/model/info", lambda request: {"data": [{"model_name": "smol", "litellm_params": route}]})
