/* A stored manifest: its root, and its parts as they are needed. */
#ifndef ENGINE_PIPELINE_MANIFEST_READER_H
#define ENGINE_PIPELINE_MANIFEST_READER_H

#include "backends/storage.h"
#include "engine/manifest/manifest.h"

/* Zero is closed. An object that is missing or bad gives CKPT_ECORRUPT, and a message with its key.
 */
typedef struct contents {
    storage *io;
    root top;
    object_ref stored_root;
    part **parts; /* by rank; one that has not been read is NULL */
    pthread_mutex_t lock;
} contents;

/* `expected` is what the log says of the root, or NULL to take it as found. */
int contents_open(contents *out, storage *io, uid save, const object_ref *expected,
                  const cancel_flag *cancel);

/* Opens a root that came from elsewhere than `io`. */
int contents_adopt(contents *out, storage *io, uid save, const buffer *object);

/* Thread-safe. Reads the parts whose rank is marked in `wanted`, or with NULL all. */
int contents_read_parts(contents *listed, const bool *wanted, const cancel_flag *cancel);

/* The piece behind one of an entry's tiles, whose part has been read. */
int contents_piece(const stored_piece **piece, const contents *listed, const root_entry *entry,
                   const tile *where);

/* Calls `visit` for each chunk of the parts that have been read. */
typedef int (*chunk_visit_fn)(void *arg, const stored_piece *piece, chunk *row);
int contents_each_chunk(const contents *listed, chunk_visit_fn visit, void *arg);

/* Adds the packs that those parts use, and sorts the list. */
int contents_list_packs(pack_list *packs, const contents *listed);

/* Opens a manifest with all its parts. Close it even if this fails. */
int contents_open_whole(contents *out, storage *io, uid save, const object_ref *expected,
                        const cancel_flag *cancel);
void contents_close(contents *listed);

#endif
