# FCN with a head that reports its accuracy on some batches only. The logs show its mean over
# the ranks that have it.
_base_ = 'mmseg::fcn/fcn_r18-d8_4xb2-80k_cityscapes-512x1024.py'

# The second import only supplies the example's head.
custom_imports = dict(
    imports=['mmddp_guard.auto', 'mmddp_guard.hosts.demo.mmseg_head'], allow_failed_imports=False
)

model = dict(decode_head=dict(type='SometimesAccuracyFCNHead'))
