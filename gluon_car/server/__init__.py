"""The HTTP server behind `serve`.

`routes` translates requests into calls to `services`, which are independent of HTTP. `static`
contains the web app, and `security` the host, origin and token checks for every request.
"""
