"""How things move: the planar pushing kernel, and the arm's servo."""
