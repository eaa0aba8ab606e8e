"""Checks the validation rollouts of an Agent Lightning run.

    online, offline, console  ->  History  ->  checks  ->  CheckResult  ->  output

Each of the three readers gives the same `History`, so one set of checks judges them all. A run of another trainer
is checked on the one figure that its evaluations have.
"""
