"""The Cost interface and its implementations: stored, streamed and sharded."""
