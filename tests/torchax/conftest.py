# Importing the facade adds to every tensor, so test_facade.py runs these in a process of their own.
collect_ignore = ["facade"]
