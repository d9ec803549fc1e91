# YOLOX-m on eight A100s, 8 images each. A batch without boxes leaves its regression branch unused.
import mmcv
import mmdet

# In a clone of mmdetection, write the relative path instead.
_base_ = f'{mmdet.__path__[0]}/.mim/configs/yolox/yolox_m_8x8_300e_coco.py'

custom_imports = dict(imports=['mmddp_guard'], allow_failed_imports=False)
# A plain `custom_hooks = [...]` would drop the base's mode switch, norm sync and EMA.
custom_hooks = [*mmcv.Config.fromfile(_base_).custom_hooks, dict(type='DDPGuardHook')]

del mmcv, mmdet  # older versions of MMCV take every name here for a config key
