# RTMDet-Ins, trained on background images too. On those, its SyncBN kernel branch feeds no loss.
_base_ = 'mmdet::rtmdet/rtmdet-ins_tiny_8xb32-300e_coco.py'

custom_imports = dict(imports=['mmddp_guard.auto'], allow_failed_imports=False)

train_dataloader = dict(dataset=dict(filter_cfg=dict(filter_empty_gt=False)))
