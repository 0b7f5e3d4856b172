"""A fake azure-identity. The real credentials contact addresses other than loopback."""

import time

from azure.core.credentials import AccessToken


class DefaultAzureCredential:
    def __init__(self, **options):
        pass

    def get_token(self, *scopes, **options):
        return AccessToken("entra-fake-token", int(time.time()) + 3600)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        pass


def get_bearer_token_provider(credential, *scopes):
    return lambda: credential.get_token(*scopes).token
