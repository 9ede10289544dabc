"""Push logs: writing ours, and reading those of any lab.

A push log is a CSV file with the columns t, object_x, object_y, object_yaw, pusher_x and pusher_y, in seconds, metres
and radians, in the robot's base frame. The object's cells are empty where it was not seen. A column `episode` separates
trials. `writing.COLUMNS` lists the optional columns, and `objects` those for several objects.

`reading.read_log` is the entry point. It parses the file with `csv_reading`, merges rows from separate streams with
`streams`, and looks for wrong units and frames with `checks`. `selection` then picks the pushes of one object.
"""
