"""An mmseg head whose keys depend on the batch. The example configs import it."""

from __future__ import annotations

from mmseg.models.builder import HEADS
from mmseg.models.decode_heads import FCNHead
from torch import Tensor


@HEADS.register_module(force=True)
class SometimesAccuracyFCNHead(FCNHead):  # type: ignore[misc]
    """Reports ``acc_seg`` only for a batch that has labelled pixels, as it means nothing else."""

    def losses(self, logits: Tensor, labels: Tensor) -> dict[str, object]:  # mmseg 0.x
        return self._without_empty_accuracy(super().losses(logits, labels), labels)

    def loss_by_feat(self, logits: Tensor, samples: object) -> dict[str, object]:  # mmseg 1.x
        losses = super().loss_by_feat(logits, samples)
        return self._without_empty_accuracy(losses, self._stack_batch_gt(samples))

    def _without_empty_accuracy(
        self, losses: dict[str, object], labels: Tensor
    ) -> dict[str, object]:
        if (labels == self.ignore_index).all():
            del losses['acc_seg']
        return losses
