"""`thinkroute check`: short probes of a model on its live engine. It prints nothing: the command does.

results   what a probe found, as data
bench     sends a probe's request down the path that every request takes, and records it
upstream  asks an upstream the two things that no reply shows
faults    what can be wrong with any reply, and whose fault that is
probes    each probe's request, and what it expects
run       loads the model as `serve` does, and runs the probes in order
"""
