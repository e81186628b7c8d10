/* What both kinds of import share, and one import as a stage of a larger operation. */
#ifndef ENGINE_IMPORT_IMPORT_H
#define ENGINE_IMPORT_IMPORT_H

#include "engine/store/op.h"

#include <chunkpoint/bindings.h>

/* The first member of a job, which each of its functions is given as `arg`. */
struct ckpt_import {
    int (*look)(ckpt_op *op, void *arg);
    int (*run)(ckpt_op *op, void *arg); /* with or without a look before it */
    void (*free)(void *arg);
    bool has_looked, has_pickles;
};

/* Hands a job over if `status` is CKPT_OK, and otherwise frees it. Returns `status`. */
int import_hand_over(ckpt_import **out, ckpt_import *import, int status);

/* ckpt_store_import on the calling thread. */
int import_inline(ckpt_op *op, ckpt_store *store, const char *source, const char *run, int64_t step,
                  const ckpt_import_options *options);

/* Saves nothing, and gives CKPT_EEXISTS unless `stored` holds, byte for byte, what an import of the
 * source would save, raw or not. Damage in `stored` gives CKPT_ECORRUPT. */
int import_compare(ckpt_op *op, ckpt_checkpoint *stored, const char *source,
                   const ckpt_import_options *options);

#endif
