"""The execution context, memory limits, ranks, progress reports and errors."""
