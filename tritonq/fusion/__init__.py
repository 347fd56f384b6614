"""Fusions at run time. No module is replaced or moved: each keeps its name, its weights and its own behaviour.

A fusion belongs to an owner, the innermost module whose `forward` calls all of its members. Only during that call,
without gradients, and with no hook on a member, do the members take roles and pass deferred values. All else is local
to the call, so nothing is cached between calls or shared between threads.
"""
