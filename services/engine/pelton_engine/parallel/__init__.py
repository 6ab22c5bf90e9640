"""Tensor parallelism: one model, split over several processes that run the same step plans.

Rank 0, the leader, is the loop's own process. It alone schedules, and only its samples count.
"""
