/* A store's queue of warnings. */
#ifndef ENGINE_STORE_WARNINGS_H
#define ENGINE_STORE_WARNINGS_H

#include <chunkpoint/chunkpoint.h>

/* Queues a line for ckpt_store_next_warning. */
void store_warn(ckpt_store *store, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* Warns `store` of what the storage of `about` advises, the first time that it is asked. */
void store_warn_of_advice(ckpt_store *store, ckpt_store *about);

#endif
