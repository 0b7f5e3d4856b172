"""The operator's web console. It only parses requests and renders pages: the queries are in `shim.admin`.

Invariants:

1. Every request passes through `access.AuthMiddleware`, and a browser never receives a cookie.
2. A GET has no side effects. Only the editor writes to the store, and only the playground starts runs.
3. Stored text is never interpreted. Templates escape everything, scripts set only `textContent`, only an http(s) URL
   becomes a link, and a file is served only as a download or an `<img>`.
"""
