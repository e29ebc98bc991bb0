"""Which language a file is in, and which classes and functions it defines."""
