"""Save and load converted models, in our format and in those of other tools."""
