"""OpenAI's shapes to and from rabbet's own, for the server, the remote backend and saved chats."""
