"""The record: its plain data, its format and its writer. See docs/record.md.

The writer has a thread of its own, and data flows one way: `Inlet` takes it on any thread, `Worker` carries it to that
thread, `Keeper` decides where it belongs, `Backlog` encodes it, and `RecordWriter` appends it to the segments.
"""
