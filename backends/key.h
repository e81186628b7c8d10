/* What counts as the name of an object. Valid keys cannot lead out of their store. */
#ifndef BACKENDS_KEY_H
#define BACKENDS_KEY_H

#include <stdbool.h>

enum {
    KEY_LONGEST = 1024 /* bytes, as on S3 */
};

bool key_is_valid(const char *key);
int key_check(const char *key);

/* A prefix is the start of a valid key: it may be empty, or end anywhere in a segment. */
int key_check_prefix(const char *prefix);

#endif
