"""The intermediate representation: symbolic sizes, the Plan, and what is known about it."""
