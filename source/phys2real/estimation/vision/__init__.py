"""A prior on the centre of mass, from photos and a vision-language model."""
