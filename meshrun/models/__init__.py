"""Models from elsewhere and for elsewhere: families, Hugging Face folders and PEFT adapters."""
