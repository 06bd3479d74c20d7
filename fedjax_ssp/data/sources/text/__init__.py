"""Text, chats and token files."""
