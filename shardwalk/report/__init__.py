"""report.html: a run at a glance, in one file that needs no network."""
