/* Twins: chunks of one save that hold the same bytes, of which only the first is stored.
 *
 * The first one's raw bytes may have left the ring by the time that another comes. So unless both
 * have a SHA-256, that one is compared with what was stored. */
#ifndef ENGINE_PIPELINE_TWINS_H
#define ENGINE_PIPELINE_TWINS_H

#include "base/map.h"
#include "engine/pipeline/packer.h"
#include "engine/pipeline/plan.h"

struct twins {
    struct storage *storage;
    struct packer *packer;
    struct meter *meter;

    pthread_mutex_t lock;
    pthread_cond_t changed;
    struct map firsts; /* by checksum */
};

void twins_init(struct twins *twins, struct storage *storage, struct packer *packer,
                struct meter *meter);
void twins_free(struct twins *twins);

/* Sets the chunk's `twin`, if it has one. Later chunks with its checksum wait for twins_settle,
 * which must follow once it has a location or has failed. */
int twins_find(struct twins *twins, struct planned_chunk *planned, const uint8_t *raw,
               struct scratch *scratch);
void twins_settle(struct twins *twins, struct planned_chunk *planned);

#endif
