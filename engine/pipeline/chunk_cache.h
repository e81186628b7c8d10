/* What a job has itself written or loaded, by checksum. A chunk found here needs no SHA-256, no
 * copy and no read but its turn in the sample. All functions are thread-safe. */
#ifndef ENGINE_PIPELINE_CHUNK_CACHE_H
#define ENGINE_PIPELINE_CHUNK_CACHE_H

#include "base/map.h"
#include "base/system.h"
#include "engine/manifest/manifest.h"

enum {
    MAX_WITNESSES = 8
};

/* The manifest that a chunk was seen in. While that is live, so is the chunk. */
struct witness {
    struct uid id, save;
    char run[CKPT_MAX_LABEL_BYTES + 1];
};

struct remembered {
    struct chunk row;
    struct uid save; /* of its witness */
};

struct remembered_list {
    VEC_MEMBERS(struct remembered);
};

struct memo {
    uint64_t turn; /* counts the owner's commits, and is its own */
    pthread_mutex_t lock;
    struct map chunks;
    VEC(struct remembered *) all;
    struct witness witnesses[MAX_WITNESSES];
    size_t witness_count;
};

void memo_init(struct memo *seen);
void memo_clear(struct memo *seen);
void memo_free(struct memo *seen);

/* These only save work later, so they cannot fail. One witness too many clears the memo first. */
void memo_add_witness(struct memo *seen, const char *run, struct uid id, struct uid save);
void memo_add_chunk(struct memo *seen, struct uid save, const struct chunk *row);

size_t memo_witnesses(struct memo *seen, struct witness out[MAX_WITNESSES]);

/* Adds a copy of everything that it has. */
int memo_copy_chunks(struct memo *seen, struct remembered_list *out);

/* Finds a chunk with the checksum and raw size of `wanted`. */
bool memo_find(struct memo *seen, const struct chunk *wanted, struct remembered *found);

#endif
