/* A small store that the library writes, with every kind of record. Targets take their seeds from
 * it, and the objects that an input refers to. It is made at the first call, and lasts. */
#ifndef TESTS_FUZZ_HARNESS_SAMPLE_H
#define TESTS_FUZZ_HARNESS_SAMPLE_H

#include "tests/fuzz/harness/objects.h"

struct sample_object {
    char *key;
    struct buffer bytes;
};

struct sample_objects {
    VEC_MEMBERS(struct sample_object);
};

/* Sorted by key. */
const struct sample_objects *sample_store(void);

/* The same of the store that the first release wrote, whose objects all have version 1. */
const struct sample_objects *sample_first_store(void);

/* Whether an object is an envelope of this kind. */
bool sample_is(const struct sample_object *object, enum object_kind kind);

/* Empties the targets' store, then puts the objects of both samples whose keys contain `words`. */
void sample_restore(const char *words);

/* Seeds of both versions: a snapshot, which may be empty, and then the records after it. */
void sample_seed_logs(struct buffer_list *seeds);

#endif
