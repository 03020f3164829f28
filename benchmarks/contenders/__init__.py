"""One module for each library, since hitorch and torchax cannot share a process.

Each has `prepare(workload, compiled, on_gpu)`, which returns a function of no arguments. That runs
the workload once, waits for all of its work, and returns something that NumPy can read.
"""
