/* Every manifest that has been written: whose contents it holds, which bytes it needs, and where it
 * has been committed. Unlike the model it needs no whole log, so it serves in every store. */
#ifndef TESTS_SIMULATION_LEDGER_H
#define TESTS_SIMULATION_LEDGER_H

#include "engine/state/record.h"
#include "tests/simulation/request.h"
#include "tests/simulation/site.h"

enum {
    MOST_MANIFESTS = 192
};

struct extent {
    struct location start;
    uint32_t size;
};

struct manifest {
    struct uid save, id;
    const struct request *request; /* whose loss it has */
    struct manifest *first; /* of its checkpoint; that one's request says what the contents are */
    struct summary order;   /* its generation, step and revision */
    uint32_t world_size, part_count;
    struct extent chunks[160];
    size_t chunk_count;
    bool reuses, is_import;

    enum site where;       /* it was written */
    uint64_t committed_at; /* there, or 0 */
    bool live;             /* there */

    /* In the first manifest of a checkpoint: */
    bool was_tagged[TAGS], was_removed[SITES];
};

void ledger_begin(void);

/* The store tells of these as they happen. */
void ledger_see_root(enum site where, const struct buffer *object, const struct process *sender);
void ledger_see_record(enum site where, const struct record *record);

const struct manifest *ledger_at(size_t index); /* NULL past the last */
const struct manifest *ledger_of_save(struct uid save);
const struct manifest *ledger_of_request(const struct request *request);
const struct manifest *ledger_live(enum site where, struct uid id);

/* Checks that a checkpoint has its own step, and only metrics and tags that were given to its
 * contents. Gives its first manifest. */
const struct manifest *ledger_identify(const ckpt_info *info);

bool manifest_needs(const struct manifest *stored, const char *key);

/* Whether every object that it needs is there, and none has rotted. */
bool manifest_is_whole(const struct manifest *stored, enum site where);

bool order_is_after(const struct summary *a, const struct summary *b);

#endif
