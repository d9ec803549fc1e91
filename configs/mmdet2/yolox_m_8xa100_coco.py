# YOLOX-m on eight A100s, 8 images each. A batch without boxes leaves its regression branch unused.
import mmdet

# In a clone of mmdetection, write the relative path instead.
_base_ = f'{mmdet.__path__[0]}/.mim/configs/yolox/yolox_m_8x8_300e_coco.py'

custom_imports = dict(imports=['mmddp_guard.auto'], allow_failed_imports=False)

del mmdet  # older versions of MMCV take every name here for a config key
