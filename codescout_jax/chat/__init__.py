"""Messages, chat templates, reasoning and tool calls."""
