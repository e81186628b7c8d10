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
typedef struct witness {
    uid id, save;
    char run[CKPT_MAX_LABEL_BYTES + 1];
} witness;

typedef struct remembered {
    chunk row;
    uid save; /* of its witness */
} remembered;

typedef VEC(remembered) remembered_list;

typedef struct memo {
    uint64_t turn; /* counts the owner's commits, and is its own */
    pthread_mutex_t lock;
    map chunks;
    VEC(remembered *) all;
    witness witnesses[MAX_WITNESSES];
    size_t witness_count;
} memo;

void memo_init(memo *seen);
void memo_clear(memo *seen);
void memo_free(memo *seen);

/* These only save work later, so they cannot fail. One witness too many clears the memo first. */
void memo_add_witness(memo *seen, const char *run, uid id, uid save);
void memo_add_chunk(memo *seen, uid save, const chunk *row);

size_t memo_witnesses(memo *seen, witness out[MAX_WITNESSES]);

/* Adds a copy of everything that it has. */
int memo_copy_chunks(memo *seen, remembered_list *out);

/* Finds a chunk with the checksum and raw size of `wanted`. */
bool memo_find(memo *seen, const chunk *wanted, remembered *found);

#endif
