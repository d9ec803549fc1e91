# Rotated Faster R-CNN on DOTA for four RTX 4090s, 2 images each, with the empty tiles kept.
_base_ = 'mmrotate::rotated_faster_rcnn/rotated-faster-rcnn-le90_r50_fpn_1x_dota.py'

# The second import is optional. It tests the GPUs' links, and turns off peer-to-peer if it hangs.
custom_imports = dict(imports=['mmddp_guard.auto', 'mmddp_guard.cure'], allow_failed_imports=False)

train_dataloader = dict(dataset=dict(filter_cfg=dict(filter_empty_gt=False)))
optim_wrapper = dict(optimizer=dict(lr=0.02))  # the base's 0.005 is for one GPU
