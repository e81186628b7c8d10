/* A backend as an application might write one: objects in memory, and no optional functions. */
#ifndef TESTS_BACKENDS_MEMORY_H
#define TESTS_BACKENDS_MEMORY_H

#include <chunkpoint/backend.h>

extern const ckpt_backend_ops memory_ops;

/* The `arg` to register it with: an empty store, which child processes share. */
void *memory_new_store(void);

/* Empties a store that nobody is using. */
void memory_clear(void *store);

#endif
