"""The `/api` routes. Their parameter names and response fields are part of the HTTP API.

`create_app` includes the `router` of every module in this package.
"""
