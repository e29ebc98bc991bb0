"""Terminal tasks in Harbor's format: a shell in a whole machine, graded by the task's script."""
