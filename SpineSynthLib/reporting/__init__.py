"""The report schema, and the writers of result files, figures and exports."""
