"""The APIs that agents speak. Each is read as a chat request, and answered in its own shapes."""
