"""Where the object's marker is, as a tracker sees it."""
