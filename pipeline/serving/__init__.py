"""The OpenAI API: a server for any engine, and a client that verifies any server."""
