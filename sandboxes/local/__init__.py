"""Back ends whose commands are children of this process, under one supervisor each."""
