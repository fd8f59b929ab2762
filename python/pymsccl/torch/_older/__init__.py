"""For PyTorch before 2.16, whose C++ cannot fully use a back end that is written in Python.

It can call a process group that is written in Python, so one stands in front of the back end.
Only `_groups.create` imports this package, and it can go when those releases do.
"""
