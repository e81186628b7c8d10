/* A spool: stored chunks that have been fetched and checked ahead of a load. It keeps them in
 * memory up to a budget, and the rest in an unnamed temporary file. It is thread-safe. */
#ifndef ENGINE_PIPELINE_SPOOL_H
#define ENGINE_PIPELINE_SPOOL_H

#include "engine/manifest/chunk.h"

struct spool;

int spool_new(struct spool **out, uint64_t budget);
void spool_free(struct spool *spool);

int spool_put(struct spool *spool, const struct chunk *chunk, const uint8_t *stored);

/* False for NULL. */
bool spool_has(struct spool *spool, const struct chunk *chunk);

/* Of one that it has. */
int spool_get(struct spool *spool, const struct chunk *chunk, uint8_t *stored);

#endif
