"""The server's logic, independent of HTTP. `workspace.Workspace` creates and owns the services.

The field names of the dataclasses that services return are the JSON keys of the HTTP API.
"""
