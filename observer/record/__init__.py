"""Writes a run's record, on a thread of its own. See docs/record.md.

Data flows one way: `Inlet` takes it on any thread, `Worker` carries it to the writer's thread, `Keeper` decides where
it belongs, `Backlog` encodes it, and `RecordWriter` appends it to the segments.
"""
