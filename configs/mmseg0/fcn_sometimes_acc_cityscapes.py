# FCN with a head that reports its accuracy on some batches only. Unguarded, the first batch
# without a labelled pixel ends the job with "loss log variables are different across GPUs!".
import mmseg

# In a clone of mmsegmentation, write the relative path instead.
_base_ = f'{mmseg.__path__[0]}/.mim/configs/fcn/fcn_r18-d8_512x1024_80k_cityscapes.py'

# The second import only supplies the example's head.
custom_imports = dict(
    imports=['mmddp_guard.auto', 'mmddp_guard.hosts.demo.mmseg_head'], allow_failed_imports=False
)

model = dict(decode_head=dict(type='SometimesAccuracyFCNHead'))

del mmseg  # older versions of MMCV take every name here for a config key
