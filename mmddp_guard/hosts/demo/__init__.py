"""The small MMEngine detector that ``mmddp-guard demo`` trains."""
