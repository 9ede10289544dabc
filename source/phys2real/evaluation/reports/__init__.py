"""What users read of an evaluation or a diagnosis: the summary, the listings, the plots and the HTML pages."""
