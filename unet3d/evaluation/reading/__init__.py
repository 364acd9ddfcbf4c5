"""A blind reading: people try to tell samples from real scans."""

PAGE, KEY = "reading.html", "key.json"  # The files of a study.
