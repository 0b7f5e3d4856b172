"""The locations in the dashscope package that `shim.install` patches.

They are separate from `dashscope_sdk`, which imports dashscope, because `install` must not load an unused SDK.
"""

HTTP_MODULES = ("dashscope.client.base_api", "dashscope.legacy_1x.client.base_api")
"""The modules that create a `requests.Session()` for each Assistant API call. The SDK accepts no session argument."""

REQUESTS_GLOBAL = "requests"
"""The name under which each of those modules has imported the requests package."""
