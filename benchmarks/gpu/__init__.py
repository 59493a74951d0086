"""`make bench-gpu` measures the GPU backend against its targets and against other programs.

A workload is one task to time, such as `prepare` from text, and a contender is one program or
backend that performs it. In this package, "the baseline" is the CPU backend of the release that
`options.RELEASE` names.
"""
