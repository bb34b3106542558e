"""Tables. Every format is read into Arrow columns, whose types are then inferred in one place."""
