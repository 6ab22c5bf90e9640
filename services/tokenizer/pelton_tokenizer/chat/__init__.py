"""Chats: templates, tools, and the parsers of reasoning and tool calls."""
