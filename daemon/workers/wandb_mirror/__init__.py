"""Mirrors runs of the W&B service into files that only grow, and that are then read like any log.

    worker  --Request-->  fetch, in a child process  -->  mirror files
            <--Answers--

The files are all the state that there is, so either process can be killed at any moment.
"""
