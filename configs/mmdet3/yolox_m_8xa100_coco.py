# YOLOX-m on eight A100s, 8 images each. A batch without boxes leaves its regression branch unused.
_base_ = 'mmdet::yolox/yolox_m_8xb8-300e_coco.py'

custom_imports = dict(imports=['mmddp_guard.auto'], allow_failed_imports=False)
