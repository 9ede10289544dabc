"""Pages and pictures of evaluations, diagnoses and posteriors."""
