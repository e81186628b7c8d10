/* Ids, hashes and lists of packs, and making and parsing the keys of stored objects. */
#include "engine/object/ids.h"

#include "base/text.h"

#include <inttypes.h>
#include <openssl/evp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

bool uid_equal(struct uid a, struct uid b)
{
    return memcmp(&a, &b, sizeof a) == 0;
}

bool uid_is_set(struct uid id)
{
    return !uid_equal(id, (struct uid){0});
}

struct uid_text uid_hex(struct uid id)
{
    struct uid_text hex;
    text_from_bytes(hex.text, &id, sizeof id);
    return hex;
}

/* Builds of xxHash that pick their vector instructions at run time export this beside the plain
 * function, which is then held to the baseline instruction set. */
extern XXH128_hash_t XXH3_128bits_dispatch(const void *bytes, size_t size)
    __attribute__((weak, visibility("default")));

struct checksum checksum_of(const void *bytes, size_t size)
{
    XXH128_canonical_t canonical;
    XXH128_canonicalFromHash(&canonical, XXH3_128bits_dispatch ? XXH3_128bits_dispatch(bytes, size)
                                                               : XXH3_128bits(bytes, size));
    struct checksum sum;
    memcpy(&sum, &canonical, sizeof sum);
    return sum;
}

uint8_t run_first_byte(const char *run)
{
    return checksum_of(run, strlen(run)).bytes[0];
}

struct checksum checksum_chain(struct checksum so_far, struct checksum next)
{
    struct checksum both[] = {so_far, next};
    return checksum_of(both, sizeof both);
}

bool checksum_equal(struct checksum a, struct checksum b)
{
    return memcmp(&a, &b, sizeof a) == 0;
}

int sha256_of(struct sha256 *out, const void *bytes, size_t size)
{
    if (EVP_Digest(bytes, size, out->bytes, NULL, EVP_sha256(), NULL))
        return CKPT_OK;
    return fail(CKPT_ENOMEM, "OpenSSL could not compute a SHA-256");
}

int pack_id_compare(const void *a, const void *b)
{
    const struct pack_id *x = a, *y = b;
    int order = memcmp(&x->save, &y->save, sizeof x->save);
    if (order != 0)
        return order;
    return x->rank != y->rank ? COMPARE(x->rank, y->rank) : COMPARE(x->number, y->number);
}

void packs_encode(struct buffer *out, const struct pack_ref *packs, size_t count)
{
    packs_encode_as(out, packs, count, false);
}

void packs_encode_as(struct buffer *out, const struct pack_ref *packs, size_t count,
                     bool first_version)
{
    buffer_put_varint(out, count);
    for (size_t i = 0; i < count; i++) {
        bool new_save = i == 0 || !uid_equal(packs[i].id.save, packs[i - 1].id.save);
        buffer_put_varint(out, new_save);
        if (new_save)
            buffer_put(out, &packs[i].id.save, sizeof(struct uid));
        buffer_put_varint(out, packs[i].id.rank);
        buffer_put_varint(out, packs[i].id.number);
        buffer_put_varint(out, packs[i].size);
        if (first_version)
            continue;
        buffer_put_varint(out, packs[i].used);
        buffer_put_varint(out, packs[i].written_s);
    }
}

struct pack_ref *packs_decode(struct cursor *in, size_t *count, struct arena *arena)
{
    struct pack_ref *packs = cursor_array(in, count, 4, arena, sizeof *packs);
    struct pack_id id = {0};
    for (size_t i = 0; i < *count; i++) {
        if (cursor_varint(in, 1))
            cursor_get(in, &id.save, sizeof id.save);
        id.rank = (uint32_t)cursor_varint(in, UINT32_MAX);
        id.number = (uint32_t)cursor_varint(in, UINT32_MAX);
        packs[i] = (struct pack_ref){.id = id, .size = (uint32_t)cursor_varint(in, UINT32_MAX)};
        if (in->version != 1) {
            packs[i].used = (uint32_t)cursor_varint(in, UINT32_MAX);
            packs[i].written_s = (uint32_t)cursor_varint(in, UINT32_MAX);
        }
        cursor_require(in, i == 0 || pack_id_compare(&packs[i - 1], &packs[i]) < 0);
    }
    return packs;
}

const struct pack_ref *packs_find(const struct pack_ref *packs, size_t count, struct pack_id id)
{
    return count ? bsearch(&id, packs, count, sizeof *packs, pack_id_compare) : NULL;
}

size_t packs_sort_unique(struct pack_ref *packs, size_t count)
{
    sort_items(packs, count, sizeof *packs, pack_id_compare);
    size_t kept = 0;
    for (size_t i = 0; i < count; i++) {
        struct pack_ref *last = kept > 0 ? &packs[kept - 1] : NULL;
        if (last && pack_id_compare(last, &packs[i]) == 0)
            last->used = (uint32_t)min_u64((uint64_t)last->used + packs[i].used, last->size);
        else
            packs[kept++] = packs[i];
    }
    return kept;
}

/* Two levels of short folders, because every look at the log lists its end. */
struct object_key key_of_record(uint64_t number)
{
    uint64_t folder = number / RECORDS_IN_FOLDER;
    struct object_key key;
    snprintf(key.text, sizeof key.text, KEY_LOG "%08" PRIu64 "/%02" PRIu64 "/%02" PRIu64,
             folder / RECORDS_IN_FOLDER, folder % RECORDS_IN_FOLDER, number % RECORDS_IN_FOLDER);
    return key;
}

struct object_key key_of_snapshot(uint64_t number)
{
    struct object_key key;
    snprintf(key.text, sizeof key.text, KEY_SNAPSHOTS "%012" PRIu64, number);
    return key;
}

struct object_key key_in_save(struct uid save, const char *name)
{
    struct object_key key;
    snprintf(key.text, sizeof key.text, KEY_SAVES "%s/%s", uid_hex(save).text, name);
    return key;
}

struct object_key key_of_root(struct uid save)
{
    return key_in_save(save, "root");
}

struct object_key key_of_part(struct uid save, uint32_t rank)
{
    char name[32];
    snprintf(name, sizeof name, "part-%" PRIu32, rank);
    return key_in_save(save, name);
}

struct object_key key_of_pack(struct pack_id pack)
{
    char name[32];
    snprintf(name, sizeof name, "pack-%" PRIu32 "-%" PRIu32, pack.rank, pack.number);
    return key_in_save(pack.save, name);
}

struct object_key key_of_heartbeat(struct uid save, int64_t wall_ms)
{
    char name[32];
    snprintf(name, sizeof name, "alive-%" PRId64, wall_ms);
    return key_in_save(save, name);
}

struct object_key key_of_signal(struct uid save, const char *name)
{
    struct object_key key;
    snprintf(key.text, sizeof key.text, KEY_SIGNALS "%s.%s", uid_hex(save).text, name);
    return key;
}

struct object_key key_of_run_metadata(const char *run)
{
    struct checksum sum = checksum_of(run, strlen(run));
    struct uid name;
    memcpy(&name, &sum, sizeof name);
    struct object_key key;
    snprintf(key.text, sizeof key.text, KEY_METADATA "%s/", uid_hex(name).text);
    return key;
}

struct object_key key_of_metadata(const char *run, struct uid save)
{
    struct object_key key = key_of_run_metadata(run);
    memcpy(key.text + strlen(key.text), uid_hex(save).text, CKPT_ID_SIZE);
    return key;
}

struct object_key key_of_run_saves(const char *run)
{
    struct object_key key;
    snprintf(key.text, sizeof key.text, KEY_SAVES "%02x", run_first_byte(run));
    return key;
}

struct object_key key_of_lease(struct uid save, struct uid reader, int64_t until_ms)
{
    struct object_key key;
    snprintf(key.text, sizeof key.text, KEY_LEASES "%s.%.16s-%" PRId64, uid_hex(save).text,
             uid_hex(reader).text, until_ms);
    return key;
}

/* The parsers read numbers loosely, then accept only a key that they would have written. */
static uint64_t number_after(const char *text, char separator, bool last)
{
    const char *at = last ? strrchr(text, separator) : strchr(text, separator);
    return at ? strtoull(at + 1, NULL, 10) : 0;
}

static bool is_key(const char *key, struct object_key expected)
{
    return strcmp(key, expected.text) == 0;
}

uint64_t key_record_number(const char *key)
{
    uint64_t number = 0;
    for (const char *at = key; (at = strchr(at, '/')); at++)
        number = number * RECORDS_IN_FOLDER + strtoull(at + 1, NULL, 10);
    return is_key(key, key_of_record(number)) ? number : 0;
}

uint64_t key_snapshot_number(const char *key)
{
    uint64_t number = number_after(key, '/', false);
    return is_key(key, key_of_snapshot(number)) ? number : 0;
}

struct save_object key_parse_save_object(const char *key)
{
    struct save_object object = {0};
    struct uid *save = &object.pack.save;
    if (!text_starts_with(key, KEY_SAVES) ||
        !text_to_bytes(save, sizeof *save, key + strlen(KEY_SAVES)))
        return object;
    object.pack.rank = (uint32_t)number_after(key, '-', false);
    object.pack.number = (uint32_t)number_after(key, '-', true);
    object.wall_ms = (int64_t)number_after(key, '-', false);
    if (is_key(key, key_of_pack(object.pack)))
        object.kind = SAVE_PACK;
    else if (is_key(key, key_of_part(*save, object.pack.rank)))
        object.kind = SAVE_PART;
    else if (is_key(key, key_of_root(*save)))
        object.kind = SAVE_ROOT;
    else if (is_key(key, key_of_heartbeat(*save, object.wall_ms)))
        object.kind = SAVE_HEARTBEAT;
    return object;
}

bool key_parse_lease(struct uid *save, int64_t *until_ms, const char *key)
{
    struct uid reader = {0};
    const char *dot = strchr(key, '.');
    *until_ms = (int64_t)number_after(key, '-', true);
    return text_starts_with(key, KEY_LEASES) &&
           text_to_bytes(save, sizeof *save, key + strlen(KEY_LEASES)) && dot &&
           text_to_bytes(&reader, sizeof reader / 2, dot + 1) &&
           is_key(key, key_of_lease(*save, reader, *until_ms));
}
