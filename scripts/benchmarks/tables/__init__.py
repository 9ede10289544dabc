"""The estimate of the centre of mass in worlds that the filter was not fitted to."""
