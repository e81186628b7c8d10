/* What names things: random ids, hashes, packs, and the keys of stored objects. */
#ifndef ENGINE_OBJECT_IDS_H
#define ENGINE_OBJECT_IDS_H

#include "base/buffer.h"

#include <chunkpoint/chunkpoint.h>

/* Names a save or a checkpoint. Zero means none. */
struct uid {
    uint8_t bytes[16];
};

struct uid_text {
    char text[CKPT_ID_SIZE];
};

bool uid_equal(struct uid a, struct uid b);
bool uid_is_set(struct uid id);

/* These return their text in a struct, so `uid_hex(id).text` lasts for the enclosing expression. */
struct uid_text uid_hex(struct uid id);

/* The ids of a run's saves start with one byte that follows from its name, so that they can be
 * listed without most of the other runs'. */
uint8_t run_first_byte(const char *run);

/* XXH3-128, in its canonical (big-endian) bytes. */
struct checksum {
    uint8_t bytes[16];
};

struct checksum checksum_of(const void *bytes, size_t size);
/* Adds one to a running checksum of checksums, which starts as zero. */
struct checksum checksum_chain(struct checksum so_far, struct checksum next);
bool checksum_equal(struct checksum a, struct checksum b);

struct sha256 {
    uint8_t bytes[32];
};

int sha256_of(struct sha256 *out, const void *bytes, size_t size);

/* The structs below have no padding, so their bytes serve as map keys. */
struct pack_id {
    struct uid save;
    uint32_t rank, number;
};

/* Format 1 has neither of the last two, which are then 0. */
struct pack_ref {
    struct pack_id id;
    uint32_t size;
    uint32_t used;      /* in a list: how many of its bytes the list's owner needs */
    uint32_t written_s; /* since 1970 */
};

/* Whether so much of a pack is in use that the rest is at most half of that. */
static inline bool pack_is_well_used(const struct pack_ref *pack)
{
    return (uint64_t)pack->used * 3 >= (uint64_t)pack->size * 2;
}

/* Also orders anything that starts with a pack_id. */
int pack_id_compare(const void *a, const void *b);

/* Lists of packs are sorted and unique. */
void packs_encode(struct buffer *out, const struct pack_ref *packs, size_t count);
void packs_encode_as(struct buffer *out, const struct pack_ref *packs, size_t count,
                     bool first_version);
struct pack_ref *packs_decode(struct cursor *in, size_t *count, struct arena *arena);
const struct pack_ref *packs_find(const struct pack_ref *packs, size_t count, struct pack_id id);
size_t packs_sort_unique(struct pack_ref *packs, size_t count); /* adds up what is used */

/* Where a chunk starts, or with WHOLE_PACK every chunk of a pack. */
struct location {
    struct pack_id pack;
    uint32_t offset;
};

#define WHOLE_PACK UINT32_MAX

struct object_key {
    char text[96];
};

#define KEY_MARKER "chunkpoint.store"
#define KEY_LOG "log/"
#define KEY_SNAPSHOTS "snapshots/"
#define KEY_SAVES "saves/"
#define KEY_METADATA "metadata/"
#define KEY_SIGNALS "signals/"
#define KEY_LEASES "leases/"

enum {
    RECORDS_IN_FOLDER = 100
};

struct object_key key_of_record(uint64_t number);
struct object_key key_of_snapshot(uint64_t number);
struct object_key key_in_save(struct uid save,
                              const char *name); /* "" gives the prefix of its objects */
struct object_key key_of_root(struct uid save);
struct object_key key_of_part(struct uid save, uint32_t rank);
struct object_key key_of_pack(struct pack_id pack);
struct object_key key_of_heartbeat(struct uid save, int64_t wall_ms);
struct object_key key_of_signal(struct uid save, const char *name);
struct object_key key_of_metadata(const char *run, struct uid save);
struct object_key key_of_run_metadata(const char *run); /* the prefix of those */

/* The prefix that they share with a few others. */
struct object_key key_of_run_saves(const char *run);
struct object_key key_of_lease(struct uid save, struct uid reader, int64_t until_ms);

/* False for a key that is not a lease's. */
bool key_parse_lease(struct uid *save, int64_t *until_ms, const char *key);

/* These give 0 for a key that is not of their kind. */
uint64_t key_record_number(const char *key);
uint64_t key_snapshot_number(const char *key);

enum save_object_kind {
    SAVE_FOREIGN, /* not something that a save writes */
    SAVE_ROOT,
    SAVE_PART,
    SAVE_PACK,
    SAVE_HEARTBEAT
};

struct save_object {
    enum save_object_kind kind;
    struct pack_id pack; /* its save; with a part also the rank; with a pack all of it */
    int64_t wall_ms;
};

struct save_object key_parse_save_object(const char *key);

#endif
