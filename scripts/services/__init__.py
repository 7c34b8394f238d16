"""Throwaway servers for the benchmarks and the conformance run."""
