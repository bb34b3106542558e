"""Raw datasets of every kind, as chunks of items with their labels."""
