# Rotated Faster R-CNN on DOTA for four RTX 4090s, 2 images each, with the empty tiles kept.
import mmrotate

# In a clone of mmrotate, write the relative path instead.
_base_ = (
    f'{mmrotate.__path__[0]}/.mim/configs/'
    'rotated_faster_rcnn/rotated_faster_rcnn_r50_fpn_1x_dota_le90.py'
)

# The second import is optional. It tests the GPUs' links, and turns off peer-to-peer if it hangs.
custom_imports = dict(imports=['mmddp_guard.auto', 'mmddp_guard.cure'], allow_failed_imports=False)

data = dict(train=dict(filter_empty_gt=False))
optimizer = dict(lr=0.02)  # the base's 0.005 is for one GPU

del mmrotate  # older versions of MMCV take every name here for a config key
