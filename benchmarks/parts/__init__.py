"""The parts of the serving benchmark. Each runs in a process of its own, under a time limit."""
