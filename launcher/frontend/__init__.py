"""A front end: it serves the HTTP API, and keeps the master copy of its requests' journals.

A chat request passes through these files, in this order:

1. `http/routes.py` checks its key, and `http/requests.py` reads its body and leads it through steps 2 to 4.
2. Its dialect, in `dialects/`, turns the JSON into the neutral `Conversation` of `request.py`.
3. `chat.py` writes the prompt with the help of `prompt/`, and `spec.py` makes one job for each choice.
4. `generation.py` submits the jobs to the controller through `journals.py`, and gets their tokens from there.
5. `reply/` turns those tokens into deltas of text, reasoning and tool calls.
6. `http/responses.py` and `http/stream.py` send the deltas, as the dialect's formatter writes them.
"""
