"""The mathematics: advantages, losses, updates, the step and the learner."""
