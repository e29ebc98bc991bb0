"""Programs that run a task's tests inside its sandbox, in its own Python: 3.5 or later.

They are copied there side by side, and import nothing of ours.
"""
