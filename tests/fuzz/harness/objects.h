/* The one store that targets fill: objects in memory, behind every address of the scheme. */
#ifndef TESTS_FUZZ_HARNESS_OBJECTS_H
#define TESTS_FUZZ_HARNESS_OBJECTS_H

#include "backends/storage.h"
#include "tests/fuzz/harness/fuzz.h"

#define OBJECTS_ADDRESS "fuzz://objects"

void objects_register(void);
struct storage *objects_storage(void);
void objects_clear(void);
void objects_put(const char *key, const struct buffer *object);

/* Seals a body and puts it. */
void objects_put_sealed(const char *key, enum object_kind kind, ckpt_bytes body);

ckpt_store *objects_open_store(unsigned flags);

/* Waits for an operation and closes it, unless `status` says that it did not start. */
int fuzz_finish(int status, ckpt_op **op);

#endif
