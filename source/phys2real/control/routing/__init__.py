"""Taking any method among obstacles: a route for the object, a goal ahead on it, and guards against a touch."""
