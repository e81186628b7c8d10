"""The C library, and the memory that it reads and fills."""
