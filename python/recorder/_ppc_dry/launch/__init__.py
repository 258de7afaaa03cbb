"""Starts a job's tasks on this machine, each as its launcher would have on its own node.

Python's launchers parse their own flags, and only their starting of processes is replaced. The
programs in bin/ stand in for Slurm and ssh. They may run before a script has chosen its Python, so
what they import keeps to Python 3.9.
"""
