"""Restride, a copy and each installed peer, timed in one run: python -m benchmarks --help"""
