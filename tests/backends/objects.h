/* Short ways to put, read and list objects, for the tests of backends. */
#ifndef TESTS_BACKENDS_OBJECTS_H
#define TESTS_BACKENDS_OBJECTS_H

#include "backends/storage.h"
#include "tests/support/scratch.h"

struct storage *objects_open(const char *address);

/* The same address through a second mount of $TMPDIR, if `tests/run mounts` has made one. */
const char *objects_on_other_client(const char *address);

int objects_put(struct storage *storage, const char *key, const char *text, unsigned flags);
int objects_remove(struct storage *storage, const char *key);

/* Puts each key as its own contents. The list ends with NULL. */
void objects_make(struct storage *storage, const char *const *keys);

/* These last until the test ends. The keys are joined by '|'. */
const char *objects_text(struct storage *storage, const char *key);
const char *objects_keys(struct storage *storage, const char *prefix, const char *after);

/* Aligned bytes that differ from block to block. */
struct pages objects_noise(size_t size);

#endif
