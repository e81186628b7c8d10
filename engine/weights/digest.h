/* The digest by which a checkpoint knows a base that is a file or folder. */
#ifndef ENGINE_WEIGHTS_DIGEST_H
#define ENGINE_WEIGHTS_DIGEST_H

#include "base/system.h"

enum {
    DIGEST_TEXT_SIZE = 65
};

/* The SHA-256, in hex, of the sorted SHA-256s of the weight files at `path`, or failing those of
 * all its files. Hidden ones do not count. */
int digest_weights(char text[DIGEST_TEXT_SIZE], const char *path, const cancel_flag *cancel);

/* Whether a file of a folder counts as weights. */
bool digest_is_weights(const char *path);

#endif
