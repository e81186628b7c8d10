/* Reading a stored manifest: its root at once, and its parts as they are needed. */
#ifndef ENGINE_PIPELINE_MANIFEST_READER_H
#define ENGINE_PIPELINE_MANIFEST_READER_H

#include "backends/storage.h"
#include "engine/manifest/manifest.h"

/* Zero is closed. An object that is missing or bad gives CKPT_ECORRUPT, and a message with its key.
 */
struct manifest_reader {
    struct storage *storage;
    struct root root;
    struct object_ref stored_root;
    struct part **parts; /* by rank; one that has not been read is NULL */
    pthread_mutex_t lock;
};

/* `expected` is what the log says of the root, or NULL to take it as found. */
int manifest_reader_open(struct manifest_reader *out, struct storage *storage, struct uid save,
                         const struct object_ref *expected, const cancel_flag *cancel);

/* Opens a root that came from elsewhere than `storage`. */
int manifest_reader_open_bytes(struct manifest_reader *out, struct storage *storage,
                               struct uid save, const struct buffer *object);

/* Thread-safe. Reads the parts whose rank is marked in `wanted`, or with NULL all. */
int manifest_reader_read_parts(struct manifest_reader *manifest, const bool *wanted,
                               const cancel_flag *cancel);

/* Thread-safe. Takes a part whose bytes came from elsewhere. */
int manifest_reader_add_part(struct manifest_reader *manifest, uint32_t rank,
                             const struct buffer *object);

/* Thread-safe. Reads a part that lies under another save, or in another storage, unless it has it.
 */
int manifest_reader_fetch_part(struct manifest_reader *manifest, struct storage *storage,
                               struct uid save, uint32_t rank, const cancel_flag *cancel);

/* Thread-safe. */
bool manifest_reader_has_part(struct manifest_reader *manifest, uint32_t rank);

/* The piece behind one of an entry's tiles, whose part has been read. */
int manifest_reader_piece(const struct stored_piece **piece, const struct manifest_reader *manifest,
                          const struct root_entry *entry, const struct tile *where);

/* Calls `visit` for each chunk of the parts that have been read, with its offset in its piece. */
typedef int (*row_visit_fn)(void *arg, const struct stored_piece *piece, const struct chunk *chunk,
                            uint64_t local);
int manifest_reader_each_row(const struct manifest_reader *manifest, row_visit_fn visit, void *arg);

/* Likewise for each stored chunk that they need: in place of a chain, each of its links. */
typedef int (*chunk_visit_fn)(void *arg, const struct stored_piece *piece, struct chunk *chunk);
int manifest_reader_each_chunk(const struct manifest_reader *manifest, chunk_visit_fn visit,
                               void *arg);

/* Adds the packs that those parts use, and sorts the list. */
int manifest_reader_list_packs(struct pack_list *packs, const struct manifest_reader *manifest);

/* Opens a manifest with all its parts. Close it even if this fails. */
int manifest_reader_open_whole(struct manifest_reader *out, struct storage *storage,
                               struct uid save, const struct object_ref *expected,
                               const cancel_flag *cancel);
void manifest_reader_close(struct manifest_reader *manifest);

#endif
