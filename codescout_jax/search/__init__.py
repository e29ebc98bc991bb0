"""Which functions of a repository do some words point to? Lexical search, with no model."""
