"""Turns a tree of run files into a dataset bundle that is safe to publish.

spec -> plan -> convert (in a pool, into staging) -> manifest -> folder.commit
"""
