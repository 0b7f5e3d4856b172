def list_probes(backend):
    """Returns `backend.probes` without the request that resolves a key's account."""
    return [probe for probe in backend.probes if not probe.path.endswith("/files?limit=1")]
