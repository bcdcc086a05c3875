"""Models, chats and replies: what library users hold."""
