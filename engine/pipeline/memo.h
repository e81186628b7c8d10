/* What a job has itself written or loaded, by checksum. A chunk found here needs no SHA-256, no
 * copy and no check in storage. All functions are thread-safe. */
#ifndef ENGINE_PIPELINE_MEMO_H
#define ENGINE_PIPELINE_MEMO_H

#include "base/map.h"
#include "base/system.h"
#include "engine/model/manifest.h"

enum {
    MAX_WITNESSES = 8
};

/* The manifest that a chunk was seen in. While that is live, so is the chunk. */
typedef struct witness {
    uid id, save;
    char run[CKPT_MAX_LABEL_BYTES + 1];
} witness;

typedef struct memo {
    pthread_mutex_t lock;
    map chunks;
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

/* Finds a chunk with the checksum and raw size of `wanted`, and the save that it was seen in. */
bool memo_find(memo *seen, const chunk *wanted, chunk *row, uid *save);

#endif
