"""Seeing an object on a table in depth frames: finding it, following it, and learning its shape.

The camera's frame is OpenCV's: x right, y down and z forward. The table's frame has its origin on the table and z up.

A pose is an array (6,). It begins with the object's x, y and yaw in the table's frame. Then come a small lift, roll and
pitch about the object's middle, since real depth is warped by millimetres and degrees, and a pushed object rocks.
"""
