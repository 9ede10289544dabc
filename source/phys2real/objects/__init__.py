"""What is pushed: outline, mass properties and the object folder."""
