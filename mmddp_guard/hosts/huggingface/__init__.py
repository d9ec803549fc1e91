"""The Hugging Face ``Trainer``. Nothing here is imported until a user names it."""
