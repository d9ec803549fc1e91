"""NMS and the focal loss in plain torch. The CUDA stacks have this as ``mmcv/_ext.py``."""

import torch
import torchvision


def nms(boxes, scores, iou_threshold, offset):
    return torchvision.ops.nms(boxes.float(), scores.float(), iou_threshold)


def _focal(logits, target, gamma, alpha):
    wanted = torch.nn.functional.one_hot(target, logits.size(1) + 1)[:, :-1].float()
    return torchvision.ops.sigmoid_focal_loss(logits.float(), wanted, alpha, gamma)


def sigmoid_focal_loss_forward(logits, target, weight, output, gamma, alpha):
    output.copy_(_focal(logits, target, gamma, alpha))


def sigmoid_focal_loss_backward(logits, target, weight, grad, gamma, alpha):
    with torch.enable_grad():
        logits = logits.detach().requires_grad_()
        grad.copy_(torch.autograd.grad(_focal(logits, target, gamma, alpha).sum(), logits)[0])


def get_compiler_version():
    return 'none'


get_compiling_cuda_version = get_compiler_version


def __getattr__(name):
    if name.startswith('__'):
        raise AttributeError(name)

    def missing(*args, **kwargs):
        raise NotImplementedError(f'mmcv op {name} has no stand-in')

    return missing
