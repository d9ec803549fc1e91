"""Real detectors from transformers, made small, and images for them. No guard here."""

import torch
import transformers

SIZE = 64
_BACKBONE = dict(embedding_size=8, hidden_sizes=[8, 8, 16, 16], depths=[1, 1, 1, 1])


def rt_detr():
    torch.manual_seed(0)
    config = transformers.RTDetrV2Config(
        backbone_config=transformers.RTDetrResNetConfig(
            **_BACKBONE, layer_type='basic', out_indices=[2, 3, 4]
        ),
        encoder_in_channels=[8, 16, 16],
        decoder_in_channels=[16] * 3,
        encoder_hidden_dim=16,
        d_model=16,
        encoder_ffn_dim=16,
        decoder_ffn_dim=16,
        encoder_attention_heads=2,
        decoder_attention_heads=2,
        decoder_layers=2,
        num_queries=10,
        num_denoising=4,
        num_labels=3,
    )
    return transformers.RTDetrV2ForObjectDetection(config)


def detr():
    torch.manual_seed(0)
    config = transformers.DetrConfig(
        backbone_config=transformers.ResNetConfig(**_BACKBONE, out_features=['stage4']),
        d_model=16,
        encoder_ffn_dim=16,
        decoder_ffn_dim=16,
        encoder_layers=1,
        decoder_layers=2,
        encoder_attention_heads=2,
        decoder_attention_heads=2,
        dropout=0.0,
        num_queries=6,
        num_labels=3,
        auxiliary_loss=True,
    )
    return transformers.DetrForObjectDetection(config)


def sample(index, boxes):
    generator = torch.Generator().manual_seed(index)
    labels = dict(
        image_id=torch.tensor([100 + index]),
        class_labels=torch.randint(3, (boxes,), generator=generator),
        boxes=0.2 + 0.3 * torch.rand(boxes, 4, generator=generator),
    )
    return dict(pixel_values=torch.rand(3, SIZE, SIZE, generator=generator), labels=labels)


def collate(samples):
    images = torch.stack([own['pixel_values'] for own in samples])
    return dict(pixel_values=images, labels=[own['labels'] for own in samples])


class Trainer(transformers.Trainer):
    def _get_train_sampler(self, *_):
        return torch.utils.data.SequentialSampler(self.train_dataset)


def trainer(model, samples, callbacks=(), **arguments):
    usual = dict(
        output_dir='out',
        per_device_train_batch_size=1,
        num_train_epochs=1,
        learning_rate=1e-3,
        weight_decay=0.1,
        logging_steps=1,
        save_strategy='no',
        report_to=[],
        disable_tqdm=True,
        remove_unused_columns=False,
        dataloader_pin_memory=False,
        use_cpu=not torch.cuda.is_available(),
    )
    settings = transformers.TrainingArguments(**{**usual, **arguments})
    return Trainer(model, settings, collate, samples, callbacks=list(callbacks))
