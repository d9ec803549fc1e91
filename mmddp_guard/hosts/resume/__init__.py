"""Resumes an OpenMMLab run at the very step at which it was saved. See docs/resuming.md."""
