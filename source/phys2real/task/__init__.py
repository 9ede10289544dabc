"""The pushing task, written once for both engines and for the exported graphs."""
