"""What the plug-ins are made of: for DCP, for Lightning and for Hugging Face's Trainer."""
