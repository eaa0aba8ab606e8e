"""Checks the validation rollouts of an Agent Lightning run.

    online, offline, console  ->  History  ->  checks  ->  CheckResult  ->  output

Each of the three readers gives the same `History`, so one set of checks judges them all.
"""
