/* Loading from a manifest, beside a reader that is too simple to share the engine's mistakes. */
#ifndef TESTS_FUZZ_HARNESS_LOADING_H
#define TESTS_FUZZ_HARNESS_LOADING_H

#include "engine/manifest/manifest.h"
#include "tests/fuzz/harness/objects.h"

enum {
    LARGEST_LOADED = 4096 /* bytes of an entry */
};

/* Where in its entry a region's byte lies. */
uint64_t loading_position(const ckpt_entry *entry, const struct region *region, uint64_t local);

/* Fills `bytes` with all that an entry holds, or says that it cannot be loaded. */
typedef bool (*loading_oracle)(uint8_t *bytes, const struct root_entry *stored, void *arg);

/* Commits a root whose parts and packs are in the store. Then it loads each small entry, whole and
 * in pieces, which must agree with the oracle. Returns whether all of them loaded. */
bool loading_check(const struct root *root, loading_oracle oracle, void *arg);

#endif
