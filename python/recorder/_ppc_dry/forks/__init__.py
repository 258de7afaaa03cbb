"""The fork server, which lets hundreds of ranks share one import of their libraries.

A task's Python hands itself over (client.py) before it runs its script. The server imports what
the script would (preload.py), up to the first thing that depends on the task (watch.py), and forks
a child for each client (server.py). The child returns from sitecustomize, so the interpreter runs
the script as usual.
"""
