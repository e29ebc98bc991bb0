"""Code localization, as in CodeScout: search a repository and name the code that must change."""
