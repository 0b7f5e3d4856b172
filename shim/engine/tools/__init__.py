"""The tools of a run: implementations of the `Tool` interface in `base.py`.

A tool is run by the app (`function`), by the backend (a hosted tool), or by shim (a local tool, which the model sees
as a function). An emulated tool is a local tool that replaces a hosted one if the backend cannot run that.

To add a tool:

1. Add a module with a subclass of `Tool`, `LocalTool` or `EmulatedTool`, and list the subclass in `registry.py`.
2. In each dialect that has the tool, parse it in `*_requests.py` and render its calls in `*_rendering.py`.
   DashScope sends deltas only for the types in its `_STREAMING_TOOLS`.
3. For a hosted tool with a new type of output item, describe the item in `translation/tool_calls.py`: its
   arguments, its results, what a request must `include` to get them, and how it is replayed.
"""
