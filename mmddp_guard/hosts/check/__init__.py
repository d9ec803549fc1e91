"""``mmddp-guard check`` for mmdet, mmseg and mmrotate, in both generations."""
