"""What is known of modules and optimizers, and of transformers and PEFT."""
