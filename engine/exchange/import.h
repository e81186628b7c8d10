/* One import as a stage of a larger operation. */
#ifndef ENGINE_EXCHANGE_IMPORT_H
#define ENGINE_EXCHANGE_IMPORT_H

#include "engine/ops/op.h"

/* ckpt_store_import on the calling thread, which saves `note` as well. */
int import_inline(ckpt_op *op, ckpt_store *store, const char *source, const char *run, int64_t step,
                  const ckpt_import_options *options, const ckpt_piece *note);

#endif
