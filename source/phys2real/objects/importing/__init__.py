"""From a user's mesh to an object folder."""
