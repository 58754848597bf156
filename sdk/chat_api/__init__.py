"""Serves an episode's tree over the chat APIs, for both `episode.endpoint()` and the gateway.

A request passes through these files in order:

    app.py        reads the HTTP request, and picks its API
    request.py    says what any request holds; chat.py, responses.py and messages.py each read and write one API
    history.py    hashes the messages, so that they can be compared with earlier ones
    matching.py   finds the earlier turn that they continue
    session.py    samples the next turn, or gives a retry the turn that it asked for before
"""
