"""The process that owns the arm and the tracker, and the client through which the policy's process uses it."""
