"""Make and filter tasks."""
